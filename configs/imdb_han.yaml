# HAN on IMDb, over its relations.
include: [base/imdb.yaml]

model: {name: han, heads: 8}
train: {epochs: 40}
run: runs/imdb-han
