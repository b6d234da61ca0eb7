# R-GCN on IMDb.
data: {dir: data/imdb}
store: stores/imdb
partition: {parts: 4}

model: {name: rgcn}
sampler: {name: full}
task: {metric: accuracy}
train: {epochs: 50, lr: 0.005, weight_decay: 0.001}
run: runs/imdb-rgcn
