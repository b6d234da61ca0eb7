# SGFormer on Cora. The attention tower sees little but a node's own features, so it validates better when it is weak:
# with no residual and no norm, and with dropout on its result.
include: [base/cora_normalized.yaml, base/full_graph.yaml]

model:
  name: sgformer
  heads: 1
  encoder: linear
  dropout: 0.7
  input_dropout: 0.8
  layer: {ego: none, update: {name: activation, always: true}}
task: {metric: loss}
train: {epochs: 300, patience: null, validate_every: 5, lr: 0.01, weight_decay: 0.001}
run: runs/cora-sgformer
