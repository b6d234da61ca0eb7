# GIN on PROTEINS.
include: [base/common.yaml]
data: {dir: data/proteins}
store: stores/proteins

model: {name: gin, layers: 3, hidden: 32, dropout: 0, jumping: concat}
task: {name: graph_classification, fold: 0, metric: accuracy}
train: {epochs: 50, batch_size: 64, lr: 0.003}
run: runs/proteins-gin
