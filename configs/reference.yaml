# The benchmarks' workload: a synthetic graph of the size of ogbn-products, and three layers of GraphSAGE.
out: build/reference/tables
nodes: 2449029
edges: 61859140
features: 100
classes: 47

data: {dir: '${out}'}
store: build/reference/store
partition: {parts: 8}

model: {name: sage, hidden: 256, layers: 3, dropout: 0.5}
sampler: {name: neighbor, fanouts: [15, 10, 5]}
train: {epochs: 3, batch_size: 1024, lr: 0.003}
run: build/reference/run
