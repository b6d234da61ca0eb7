# Polynormer on Minesweeper.
include: [base/minesweeper.yaml]

model: {name: polynormer, heads: 2, jumping: sum}
train: {epochs: 400, patience: 100, lr: 0.01, schedule: cosine, warmup_steps: 20, clip: 1}
run: runs/minesweeper-polynormer
