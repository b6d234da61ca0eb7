# Polynormer on Minesweeper.
data: {dir: data/minesweeper}
store: stores/minesweeper
partition: {parts: 4}

model: {name: polynormer, layers: 8, hidden: 32, heads: 2, dropout: 0.2, encoder: linear, jumping: sum}
sampler: {name: full}
task: {split: split_0, metric: roc_auc}
train: {epochs: 400, patience: 100, lr: 0.01, schedule: cosine, warmup_steps: 20, clip: 1}
run: runs/minesweeper-polynormer
