"""Transformers for sets of small graphs, most of which attend over all pairs of nodes."""

from functools import partial

from unified.zoo.entry import entry, of

transformer = partial(entry, "transformer")

ARCHITECTURES = [
    transformer(
        "graphormer",
        "Ying et al., 2021",
        suits="graphs",
        oracle="DGL GraphormerLayer",
        domain="nodes",
        channels="heads",
        propagation="biased_attention",
        message=of("dense", function="none"),
        mix="concat",
        ego="identity",
        update=of("feed_forward", function="gelu"),
        defaults={"encodings": ["degree"], "encoder": "linear"},
        departure="Norms follow the residuals. There is no encoding of the edges along a path, and no graph token.",
    ),
]
