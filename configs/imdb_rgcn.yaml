# R-GCN on IMDb.
include: [base/imdb.yaml]

model: {name: rgcn}
train: {epochs: 50}
run: runs/imdb-rgcn
