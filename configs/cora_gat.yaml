# GAT on Cora.
include: [base/cora_normalized.yaml, base/full_graph.yaml]

model:
  name: gat
  heads: 8
  dropout: 0.7
  input_dropout: 0.7
  layer: {propagation: {name: attention, dropout: 0.3}}
train: {epochs: 250, patience: null, lr: 0.01, weight_decay: 0.0005}
run: runs/cora-gat
