# Minesweeper's first split, and eight narrow layers.
include: [full_graph.yaml]
data: {dir: data/minesweeper}
store: stores/minesweeper
model: {layers: 8, hidden: 32, dropout: 0.2, encoder: linear}
task: {split: split_0, metric: roc_auc}
