"""Filters of explicit eigenvectors. Finding those takes cubic time, so these are for sets of small graphs."""

from functools import partial

from unified.zoo.entry import entry, of

spectral = partial(entry, "spectral")

ARCHITECTURES = [
    spectral(
        "spectral_cnn",
        "Bruna et al., 2014",
        suits="graphs",
        domain="nodes",
        channels=of("heads", count=8),
        propagation="eigenbasis",
        message="linear",
        mix="sum",
        ego="none",
        update="activation",
        departure="The form with smooth filters, on all the frequencies. The splines run over the eigenvalues, not "
        "their ranks, so that one filter serves many graphs.",
    ),
    spectral(
        "lanczosnet",
        "Liao et al., 2019",
        source="lrjconan/LanczosNetwork",
        suits="graphs",
        domain="nodes",
        channels=of("heads", count=3),
        propagation=[of("higher_terms", operator="laplacian"), "long_diffusion"],
        message="linear",
        mix="sum",
        ego="none",
        update="activation",
        defaults={"dropout": 0.0},
        departure="The Ritz pairs are exact eigenpairs, which the authors' code also allows. The operator has no "
        "self-loops, and edges have no types.",
    ),
    spectral(
        "specformer",
        "Bo et al., 2023",
        source="DSL-Lab/Specformer",
        suits="graphs",
        domain="nodes",
        channels=["one", of("heads", count=2)],
        propagation=["identity", "spectral_transformer"],
        message="diagonal",
        mix="sum",
        ego="none",
        update="linear",
        defaults={"encoder": "linear", "skip": True, "dropout": 0.0},
        training={"lr": 0.003},
        departure="The form for nodes, in which each feature combines the bases linearly and no edge features are "
        "read. Each layer has its own Transformer, a linear map and a skip.",
    ),
]
