# Link prediction on Cora, with a random 85/5/10 split of its edges.
include: [base/cora.yaml]

model: {name: gcn, dropout: 0}
sampler: {name: neighbor, fanouts: [15, 10]}
task: {name: link_prediction, metric: roc_auc, loss: softmax}
train: {epochs: 30, lr: 0.01}
run: runs/cora-links
