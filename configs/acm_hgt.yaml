# HGT on ACM. With 180 training papers, the embeddings of authors and subjects validate best untrained.
include: [base/full_graph.yaml]
data: {dir: data/acm}
store: stores/acm

model: {name: hgt, scaling: minmax, input_dropout: 0.5}
learnable: {lr: 0}
train: {epochs: 50, lr: 0.005, weight_decay: 0.001}
run: runs/acm-hgt
