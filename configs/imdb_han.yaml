# HAN on IMDb, over its relations.
data: {dir: data/imdb}
store: stores/imdb
partition: {parts: 4}

model: {name: han, heads: 8}
sampler: {name: full}
task: {metric: accuracy}
train: {epochs: 40, lr: 0.005, weight_decay: 0.001}
run: runs/imdb-han
