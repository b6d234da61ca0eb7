# Cora, with each row of features divided by its sum.
include: [cora.yaml]
data: {normalize: row}
store: stores/cora
