# APPNP on Cora. Dropout on the edges, as its authors have it, validates no better.
include: [base/cora_normalized.yaml, base/full_graph.yaml]

model: {name: appnp, dropout: 0.5, input_dropout: 0.8}
task: {metric: loss}
train: {epochs: 400, patience: null, validate_every: 5, lr: 0.01, weight_decay: 0.0005}
run: runs/cora-appnp
