# HGT on ACM. With 180 training papers, the embeddings of authors and subjects validate best untrained.
data: {dir: data/acm}
store: stores/acm
partition: {parts: 4}

model: {name: hgt, scaling: minmax, input_dropout: 0.5}
learnable: {lr: 0}
sampler: {name: full}
task: {metric: accuracy}
train: {epochs: 50, lr: 0.005, weight_decay: 0.001}
run: runs/acm-hgt
