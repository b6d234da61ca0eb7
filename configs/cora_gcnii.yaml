# GCNII of 16 layers on Cora.
include: [base/cora.yaml, base/full_graph.yaml]

model: {name: gcnii, layers: 16, dropout: 0.6, input_dropout: 0.6}
train: {epochs: 400, patience: null, lr: 0.01, weight_decay: 0.005}
run: runs/cora-gcnii
