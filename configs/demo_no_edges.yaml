# The demo's baseline, with its seven slots spelled out. P = I reads no edges, which leaves an MLP.
store: build/demo/store
model:
  layer:
    domain: nodes
    channels: one
    propagation: identity
    message: linear
    mix: sum
    ego: none
    update: {name: activation, function: relu}
  hidden: 64
  layers: 2
  dropout: 0.2
train: {epochs: 15, batch_size: 512, lr: 0.01}
run: build/demo/no-edges
