"""Polynomial filters whose coefficients, or whose basis, are learned.

Those that their papers start as the identity start here as a low-pass filter. From the identity, the MLP fits a few
labels before the filter has moved, and no gradient is then left to move it.
"""

from functools import partial

from unified.zoo.entry import entry, of

spectral = partial(entry, "spectral")

_MAP_FOLLOWS = "The MLP's second map follows the propagation."
_LOW_PASS = "The filter starts as a low-pass one, and not as the identity."

ARCHITECTURES = [
    spectral(
        "gprgnn",
        "Chien et al., 2021",
        source="jianhao2016/GPRGNN",
        domain="nodes",
        channels=of("hops", degree=10),
        propagation=of("polynomial", coefficients="learned"),
        message="identity",
        mix="sum",
        ego="none",
        update="sum",
        defaults={"layers": 1, "encoder": "dense"},
        departure=_MAP_FOLLOWS,
    ),
    spectral(
        "evennet",
        "Lei et al., 2022",
        source="Leirunlin/EvenNet",
        domain="nodes",
        channels=of("hops", degree=10),
        propagation=of("polynomial", operator="laplacian", coefficients="even"),
        message="identity",
        mix="sum",
        ego="none",
        update="sum",
        defaults={"layers": 1, "encoder": "dense"},
        departure=_MAP_FOLLOWS,
    ),
    spectral(
        "dagnn",
        "Liu, Gao and Ji, 2020",
        source="mengliu1998/DeeperGNN",
        domain="nodes",
        channels=of("hops", degree=10),
        propagation="polynomial",
        message="identity",
        mix="channel_gate",
        ego="none",
        update="sum",
        defaults={"layers": 1, "encoder": "dense"},
        departure="The MLP's second map follows the propagation, so the gates read hidden features and not logits.",
    ),
    spectral(
        "bernnet",
        "He et al., 2021",
        source="ivam-he/BernNet",
        domain="nodes",
        channels=of("hops", degree=10),
        propagation=of(
            "polynomial", operator="laplacian", basis="chebyshev", coefficients=of("bernstein", teleport=0.1)
        ),
        message="identity",
        mix="sum",
        ego="none",
        update="sum",
        defaults={"layers": 1, "encoder": "dense"},
        departure="The same filter is computed in Chebyshev's basis, with K products in place of K^2 / 2. "
        f"{_LOW_PASS} {_MAP_FOLLOWS}",
    ),
    spectral(
        "chebnetii",
        "He, Wei and Wen, 2022",
        source="ivam-he/ChebNetII",
        domain="nodes",
        channels=of("hops", degree=10),
        propagation=of(
            "polynomial", operator="laplacian", basis="chebyshev", coefficients=of("interpolated", teleport=0.1)
        ),
        message="identity",
        mix="sum",
        ego="none",
        update="sum",
        defaults={"layers": 1, "encoder": "dense"},
        departure=f"{_LOW_PASS} {_MAP_FOLLOWS}",
    ),
    spectral(
        "jacobiconv",
        "Wang and Zhang, 2022",
        source="GraphPKU/JacobiConv",
        domain="nodes",
        channels=of("hops", degree=10),
        propagation=of("polynomial", operator="laplacian", basis="jacobi", coefficients="product"),
        message="diagonal",
        mix="sum",
        ego="none",
        update="sum",
        defaults={"layers": 1, "encoder": "linear"},
        departure="Each hidden feature, not each class, has its own filter. One more learned factor scales all the "
        "terms.",
    ),
    spectral(
        "favardgnn",
        "Guo and Wei, 2023",
        source="yuziGuo/FarOptBasis",
        domain="nodes",
        channels=of("hops", degree=10),
        propagation="learned_basis",
        message="identity",
        mix="sum",
        ego="none",
        update="sum",
        defaults={"layers": 1, "encoder": "dense"},
        departure=_LOW_PASS,
    ),
    spectral(
        "optbasisgnn",
        "Guo and Wei, 2023",
        source="yuziGuo/FarOptBasis",
        domain="nodes",
        channels=of("hops", degree=10),
        propagation="orthonormal_basis",
        message="identity",
        mix="sum",
        ego="none",
        update="sum",
        defaults={"layers": 1, "encoder": "dense"},
        departure=f"The basis vectors have a mean square of 1, and not a length of 1. {_LOW_PASS}",
    ),
    spectral(
        "g2cn",
        "Li et al., 2022",
        source="homles11/G2CN",
        domain="nodes",
        channels=of("hops", degree=16),
        propagation=of("polynomial", operator="laplacian", basis="chebyshev", coefficients="gaussian_bands"),
        message=of("linear", tied=True),
        mix="sum",
        ego="none",
        update="activation",
        defaults={"layers": 1},
        departure="The two Gaussians are interpolated in Chebyshev's basis, with 16 products in place of 200 for "
        f"Euler's steps. {_LOW_PASS} Its one linear map is the product of the layer's and the readout's.",
    ),
]
