# What the demo's model and its baseline share, so that their scores compare.
store: build/demo/store
model: {hidden: 64, layers: 2, dropout: 0.2}
train: {epochs: 15, batch_size: 512, lr: 0.01}
