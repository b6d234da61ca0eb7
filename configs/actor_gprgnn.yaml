# GPR-GNN on Actor, starting from a filter that mostly keeps a node's own state.
data: {dir: data/actor}
store: stores/actor
partition: {parts: 4}

model:
  name: gprgnn
  input_dropout: 0.3
  layer: {propagation: {name: polynomial, coefficients: learned, alpha: 0.9}}
sampler: {name: full}
task: {split: split_0, metric: accuracy}
train: {epochs: 150, patience: null, lr: 0.01, weight_decay: 0.005}
run: runs/actor-gprgnn
