# GCNII of 16 layers on Cora.
data: {dir: data/cora}
store: stores/cora-plain
partition: {parts: 4}

model: {name: gcnii, layers: 16, dropout: 0.6, input_dropout: 0.6}
sampler: {name: full}
task: {metric: accuracy}
train: {epochs: 400, patience: null, lr: 0.01, weight_decay: 0.005}
run: runs/cora-gcnii
