# SchNet on QM7: the energy of atomisation, in kcal/mol.
data: {dir: data/qm7}
store: stores/qm7
partition: {parts: 4}

model: {name: schnet, layers: 3}
task: {name: graph_regression, metric: mae}
train: {epochs: 12, batch_size: 64, lr: 0.002, schedule: cosine}
run: runs/qm7-schnet
