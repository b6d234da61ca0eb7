# GCN on the filtered Chameleon graph.
include: [base/full_graph.yaml]
data: {dir: data/chameleon_filtered}
store: stores/chameleon_filtered

model: {name: gcn}
task: {split: split_0}
train: {epochs: 150, patience: 100, lr: 0.01}
run: runs/chameleon-gcn
