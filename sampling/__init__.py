"""Turns a store into mini-batches: plans the seeds, samples their neighbourhoods, and fetches the features.

Start reading at `Loader.batch` in loader.py. These words recur:

- A *rank* is one process of a job, and a *host* is one machine. A store is cut into *parts*. Each part belongs to one
  host, whose ranks all map it. *Local* rows are those of this host's parts, and the others are *remote*.
- A *table* is the nodes of one type, the edges of one relation, or the graphs of a set. Its rows are *numbered* from 0,
  part after part. These numbers are not the user's ids.
- An *example* is a node, edge or graph that has a term in the loss. The *seeds* are the nodes whose outputs it needs.
- A *block* is the bipartite graph of one hop, as in DGL. Its destinations are also its first sources.
- A *key* is an integer that seeds random draws.
- A function is *collective* if every rank must call it, and in the same order as other collective ones.
"""
