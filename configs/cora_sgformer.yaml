# SGFormer on Cora. The attention tower sees little but a node's own features, so it validates better when it is weak:
# with no residual and no norm, and with dropout on its result.
include: [base/cora.yaml, base/full_graph.yaml]

model:
  name: sgformer
  layers: 3
  heads: 1
  encoder: linear
  dropout: 0.7
  input_dropout: 0.8
  layer: {ego: none, update: {name: activation, always: true}}
train: {epochs: 150, patience: null, lr: 0.01, weight_decay: 0.005}
run: runs/cora-sgformer
