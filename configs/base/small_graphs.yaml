# Three layers on a set of small graphs.
include: [common.yaml]
model: {layers: 3}
train: {lr: 0.002, schedule: cosine}
