# APPNP on Cora.
include: [base/cora.yaml, base/full_graph.yaml]

model: {name: appnp, dropout: 0.6, input_dropout: 0.8}
train: {epochs: 200, patience: null, lr: 0.01, weight_decay: 0.005}
run: runs/cora-appnp
