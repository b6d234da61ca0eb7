# GraphSAGE on Minesweeper, with skips and batch norm.
include: [base/minesweeper.yaml]

model: {name: sage, norm: batch, skip: true}
train: {epochs: 250, patience: null, lr: 0.02}
run: runs/minesweeper-sage
