# GINE on ESOL: the logarithm of solubility.
data: {dir: data/esol}
store: stores/esol
partition: {parts: 4}

model: {name: gine, layers: 3, dropout: 0}
task: {name: graph_regression, metric: rmse}
train: {epochs: 50, batch_size: 32, lr: 0.002, schedule: cosine}
run: runs/esol-gine
