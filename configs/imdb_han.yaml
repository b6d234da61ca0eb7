# HAN on IMDb, along movie-actor-movie and movie-director-movie.
include: [base/imdb.yaml]

model: {name: han, heads: 8}
train: {epochs: 40}
run: runs/imdb-han
