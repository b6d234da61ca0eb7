# GAT on Cora.
data: {dir: data/cora, normalize: row}
store: stores/cora
partition: {parts: 4}

model:
  name: gat
  heads: 8
  dropout: 0.7
  input_dropout: 0.7
  layer: {propagation: {name: attention, dropout: 0.3}}
sampler: {name: full}
task: {metric: accuracy}
train: {epochs: 250, patience: null, lr: 0.01, weight_decay: 0.0005}
run: runs/cora-gat
