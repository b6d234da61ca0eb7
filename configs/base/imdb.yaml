# IMDb.
include: [full_graph.yaml]
data: {dir: data/imdb}
store: stores/imdb
train: {lr: 0.005, weight_decay: 0.001}
