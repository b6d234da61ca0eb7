# The demo's baseline, with its seven slots spelled out. P = I reads no edges, which leaves an MLP.
include: [base/demo.yaml]
model:
  layer:
    domain: nodes
    channels: one
    propagation: identity
    message: linear
    mix: sum
    ego: none
    update: {name: activation, function: relu}
run: build/demo/no-edges
