# Cora, with its features as they are.
include: [common.yaml]
data: {dir: data/cora}
store: stores/cora-plain
