# CIN on EXP, whose pairs of graphs plain message passing cannot tell apart.
data: {dir: data/exp}
store: stores/exp
partition: {parts: 4}

model: {name: cin, layers: 3, hidden: 32, dropout: 0, pooling: mean}
task: {name: graph_classification, metric: accuracy}
train: {epochs: 12, batch_size: 32, lr: 0.002, schedule: cosine}
run: runs/exp-cin
