# Every stage of `make demo`: generate, partition, train and infer.
include: [base/demo.yaml]
out: build/demo/tables
nodes: 50000
edges: 500000
features: 32
classes: 8

data: {dir: '${out}'}
partition: {parts: 4}

model: {name: sage}
sampler: {name: neighbor, fanouts: [15, 10]}
run: build/demo/sage
