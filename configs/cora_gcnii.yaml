# GCNII on Cora, with half its authors' depth and their settings, which decay the layers far more than the rest.
include: [base/cora_normalized.yaml, base/full_graph.yaml]

model: {name: gcnii, layers: 32, dropout: 0.6, input_dropout: 0.6}
task: {metric: loss}
train: {epochs: 1000, patience: 150, validate_every: 10, lr: 0.01, weight_decay: 0.0005, layer_weight_decay: 0.01}
run: runs/cora-gcnii
