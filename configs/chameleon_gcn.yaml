# GCN on the filtered Chameleon graph.
data: {dir: data/chameleon_filtered}
store: stores/chameleon_filtered
partition: {parts: 4}

model: {name: gcn}
sampler: {name: full}
task: {split: split_0, metric: accuracy}
train: {epochs: 150, patience: 100, lr: 0.01}
run: runs/chameleon-gcn
