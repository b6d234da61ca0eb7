# GPR-GNN on Actor, starting from a filter that mostly keeps a node's own state.
include: [base/full_graph.yaml]
data: {dir: data/actor}
store: stores/actor

model:
  name: gprgnn
  input_dropout: 0.3
  layer: {propagation: {name: polynomial, coefficients: learned, alpha: 0.9}}
task: {split: split_0}
train: {epochs: 150, patience: null, lr: 0.01, weight_decay: 0.005}
run: runs/actor-gprgnn
