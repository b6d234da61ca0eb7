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
  name: gcn
  layer: null
  hidden: 4
  layers: 2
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
  temporal: false
  subgraph_nodes: null
  method: walk
  walk_length: 2
  coverage: 50
  cache: 0.2
  cache_memory: 4000000000
  device_memory: null
task:
  name: link_prediction
  node_type: null
  relations:
  - node__edge__node
  split: null
  fold: null
  metric: mrr
  class_weights: null
  baseline: null
  decoder: dot
  negatives: uniform
  negative_count: 4
  candidates: null
  target_share: 0.2
  loss: softmax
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
  metric: cosine
  max_ids: 10000
  max_body: 4000000
  poll: 2.0
seed: 0
run: run
verify: false
