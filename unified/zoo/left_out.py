"""Well-known architectures that the catalogue does not have, because they cannot honestly be put in the equation."""

LEFT_OUT: dict[str, str] = {
    "linkx": "Its weights have a row for each node of one graph, and a layer's weights never depend on the graph.",
    "glognn": "It starts from LINKX's weights, which have a row for each node of one graph.",
    "tgn": "Its memory follows the order of the training stream, so results would depend on the ranks and the batches.",
    "gwnn": "Its filter has a weight for each node of one graph.",
    "unifilter": "Its basis is set by the homophily of the training labels, which no layer reads.",
    "legendrenet": "Its authors' code does not compute Legendre's basis. That basis is `jacobi` with `a` and `b` at 0.",
    "nbfnet": "Its states belong to one query, a head and a relation, so a node has no embedding of its own.",
    "care_gnn": "Its choice of neighbours is trained by a label loss inside each layer, and its thresholds by "
    "reinforcement learning between epochs. A layer sees no labels.",
}
