# GINE on ESOL: the logarithm of solubility.
include: [base/small_graphs.yaml]
data: {dir: data/esol}
store: stores/esol

model: {name: gine, dropout: 0}
task: {name: graph_regression, metric: rmse}
train: {epochs: 50, batch_size: 32}
run: runs/esol-gine
