data:
  dir: null
  nodes: {}
  edges: {}
  graphs: null
  directed: false
  reverse: false
  expander: 0
  dangling: error
  verbatim: false
  fill: null
  normalize: null
  dtype: null
  like: null
store: store
partition:
  parts: 8
  memory: 4000000000
  method: auto
  balance:
  - nodes
  - edges
  - train
  scratch: null
plugins: []
model:
  name: sign
  layer: null
  hidden: 8
  layers: 1
  heads: 4
  dropout: 0.0
  input_dropout: 0.0
  scaling: none
  encodings: []
  encoder: auto
  norm: none
  skip: false
  virtual_node: false
  jumping: last
  pooling: none
backend: auto
device: auto
threads: 1
sampler:
  name: neighbor
  fanouts:
  - 15
  - 10
  - 5
task:
  name: node_classification
  node_type: node
  split: split
  fold: null
  metric: accuracy
train:
  epochs: 100
  max_steps: 6
  batch_size: 2
  lr: 0.01
  weight_decay: 0.0
  checkpoint_every: 500
  patience: 50
  validation: auto
infer:
  output: null
  memory: 4000000000
seed: 0
run: run
verify: false
