# DistMult on WN18RR, over learnable embeddings to which a layer adds a little of each word's hypernyms and hyponyms.
# It validates worse the more the layer adds, and far worse under a whole R-GCN.
include: [base/common.yaml]
data: {dir: data/wn18rr}
store: stores/wn18rr

model:
  layer:
    domain: typed_nodes
    channels: [{name: relations, only: hypernym}, {name: relations, only: rev_hypernym}]
    propagation: {name: mean, share: 0.05}
    message: identity
    mix: sum
    ego: identity
    update: sum
  layers: 1
  hidden: 384
  input_dropout: 0.2
learnable: {lr: 0.05}
sampler: {name: neighbor, fanouts: [0], relation_fanouts: {hypernym: [3], rev_hypernym: [3]}}
task: {name: link_prediction, decoder: distmult, negative_count: 256, metric: mrr}
train: {epochs: 8, batch_size: 4096, lr: 0.01, schedule: linear}
run: runs/wn18rr-distmult
