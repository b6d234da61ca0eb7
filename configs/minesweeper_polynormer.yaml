# Polynormer on Minesweeper. Its authors train 10 layers of width 512 for 2,100 epochs.
include: [base/minesweeper.yaml]

model: {name: polynormer, heads: 1, dropout: 0.1}
train:
  epochs: 400
  patience: null
  optimizer: adamw
  lr: 0.03
  weight_decay: 0.3
  schedule: cosine
  warmup_steps: 20
  clip: 1
run: runs/minesweeper-polynormer
