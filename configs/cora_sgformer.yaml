# SGFormer on Cora, with the four GCN layers and the one head of its authors.
include: [base/cora.yaml, base/full_graph.yaml]

model: {name: sgformer, layers: 4, heads: 1, encoder: linear, dropout: 0.5, input_dropout: 0.8}
train: {epochs: 150, patience: null, lr: 0.01, weight_decay: 0.005}
run: runs/cora-sgformer
