# SGFormer on Cora. It validates better with no residual and no norm, as in its paper's GCN branch.
include: [base/cora.yaml, base/full_graph.yaml]

model:
  name: sgformer
  heads: 1
  encoder: linear
  dropout: 0.8
  input_dropout: 0.8
  layer:
    propagation: [{name: kernelized, features: sgformer, share: 0.1}, {name: symmetric, share: 0.9}]
    ego: none
    update: activation
train: {epochs: 150, patience: null, lr: 0.01, weight_decay: 0.01}
run: runs/cora-sgformer
