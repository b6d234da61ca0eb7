# CIN on EXP, whose pairs of graphs plain message passing cannot tell apart.
include: [base/small_graphs.yaml]
data: {dir: data/exp}
store: stores/exp

model: {name: cin, hidden: 32, dropout: 0, pooling: mean}
task: {name: graph_classification, metric: accuracy}
train: {epochs: 12, batch_size: 32}
run: runs/exp-cin
