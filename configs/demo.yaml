# Every stage of `make demo`: generate, partition, train and infer.
out: build/demo/tables
nodes: 50000
edges: 500000
features: 32
classes: 8

data: {dir: build/demo/tables}
store: build/demo/store
partition: {parts: 4}

model: {name: sage, hidden: 64, layers: 2, dropout: 0.2}
sampler: {name: neighbor, fanouts: [15, 10]}
train: {epochs: 15, batch_size: 512, lr: 0.01}
run: build/demo/sage
