# SchNet on QM7: the energy of atomisation, in kcal/mol.
include: [base/small_graphs.yaml]
data: {dir: data/qm7}
store: stores/qm7

model: {name: schnet}
task: {name: graph_regression, metric: mae}
train: {epochs: 12, batch_size: 64}
run: runs/qm7-schnet
