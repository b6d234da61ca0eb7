# GAT on Cora, with its authors' dropout on the inputs, the attention weights and the messages.
include: [base/cora_normalized.yaml, base/full_graph.yaml]

model:
  name: gat
  heads: 8
  dropout: 0.6
  input_dropout: 0.8
  layer: {propagation: {name: attention, dropout: 0.6, message_dropout: 0.6}}
task: {metric: loss}
train: {epochs: 500, patience: null, validate_every: 5, lr: 0.01, weight_decay: 0.001}
run: runs/cora-gat
