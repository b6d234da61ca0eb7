# Polynormer on Minesweeper, with the ten local layers of its authors at a sixteenth of their width.
include: [base/minesweeper.yaml]

model: {name: polynormer, layers: 10, heads: 1, dropout: 0.1}
train: {epochs: 300, patience: null, lr: 0.01, schedule: cosine, warmup_steps: 20, clip: 1}
run: runs/minesweeper-polynormer
