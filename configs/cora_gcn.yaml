# GCN on Cora with the Planetoid split. data.dir holds nodes.parquet and edges.parquet (docs/data.md).
include: [base/cora_normalized.yaml]

model: {name: gcn, hidden: 64, layers: 2, dropout: 0.8, input_dropout: 0.8}
sampler: {name: neighbor, fanouts: [15, 10]}
task: {name: node_classification, split: split, metric: accuracy}
train: {epochs: 200, batch_size: 1024, lr: 0.01, weight_decay: 0.001}
run: runs/cora-gcn
