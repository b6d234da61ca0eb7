# GraphSAGE on Minesweeper, with skips and batch norm.
data: {dir: data/minesweeper}
store: stores/minesweeper
partition: {parts: 4}

model: {name: sage, layers: 8, hidden: 32, dropout: 0.2, encoder: linear, norm: batch, skip: true}
sampler: {name: full}
task: {split: split_0, metric: roc_auc}
train: {epochs: 250, patience: null, lr: 0.02}
run: runs/minesweeper-sage
