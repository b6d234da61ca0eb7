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
  missing: null
  encoding: null
  label_kind: null
  time_unit: null
  time_format: null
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
  name: gine
  layer: null
  stages: null
  hidden: 4
  layers: 2
  heads: 4
  dropout: 0.0
  input_dropout: 0.0
  edge_dropout: null
  rewire: null
  scaling: auto
  encodings: []
  encoder: linear
  norm: none
  skip: false
  virtual_node: false
  jumping: last
  pooling: none
backend: auto
device: cpu
threads: null
timeout: 1800
sampler:
  name: neighbor
  fanouts:
  - 15
  - 10
  relation_fanouts: {}
  weighted: false
  temporal: true
  cache: 0.2
  cache_memory: 4000000000
  device_memory: null
task:
  name: edge_classification
  split: null
  fold: null
  split_by: time
  split_seed: null
  metric: accuracy
  relations:
  - node__edge__node
  mirrors: {}
  decoder: mlp
  class_weights: null
train:
  epochs: 100
  max_steps: 6
  batch_size: 20
  lr: 0.01
  weight_decay: 0.0
  optimizer: adam
  schedule: constant
  warmup_steps: 0
  decay_steps: null
  clip: null
  precision: float32
  init: null
  tensorboard: false
  checkpoint_every: 500
  patience: 50
  validation: auto
learnable:
  width: null
  lr: null
infer:
  output: null
  memory: 4000000000
  held_out: false
  probabilities: true
  nodes: null
  node_type: null
  pairs: null
serve:
  host: 127.0.0.1
  port: 8000
  metric: auto
  max_ids: 10000
  max_body: 4000000
  timeout: 20.0
  poll: 2.0
seed: 0
run: run
