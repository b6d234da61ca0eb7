# An R-GCN layer over all of WN18RR's relations and their reverses, on learnable embeddings, with a decoder of rotations.
include: [base/common.yaml]
data: {dir: data/wn18rr}
store: stores/wn18rr

model:
  layer:
    domain: typed_nodes
    channels: relations
    propagation: {name: mean, share: 0.2}
    message: diagonal # R-GCN's blocks, of size 1. Whole matrices validate far worse.
    mix: sum
    ego: identity
    update: sum
  layers: 1
  hidden: 128
  input_dropout: 0.2
learnable: {lr: 0.2}
sampler: {name: neighbor, fanouts: [10]}
task:
  name: link_prediction
  decoder: rotation
  # Most training edges of these relations have their reverse among the training edges.
  symmetric: [also_see, derivationally_related_form, similar_to, verb_group]
  negative_count: 512
  loop_negatives: true
  metric: mrr
train: {epochs: 36, validate_every: 12, batch_size: 4096, lr: 0.1, schedule: linear}
run: runs/wn18rr-rgcn
