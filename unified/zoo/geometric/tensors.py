"""Models whose states carry spherical tensors, all of the degrees 0 to 2 and with as many features in each."""

from typing import Any

from unified.zoo.entry import of
from unified.zoo.geometric.common import SMOOTH, geometric

_TENSORS = of("points", carry="tensors")
_WITH_LOOPS = of("cutoff", self_loops=True)
_MEAN_DEGREE = 16
_NARROW = SMOOTH | {"hidden": 16}  # A feature has nine components, and a message has many paths for each.


def _stage(layers: int | None = 1, domain: Any = _TENSORS, **slots: Any) -> dict[str, Any]:
    return {"layer": {"domain": domain, **slots}, "layers": layers}


ARCHITECTURES = [
    geometric(
        "tfn",
        "Thomas et al., 2018",
        source="tensorfieldnetworks/tensorfieldnetworks",
        domain=_TENSORS,
        channels="one",
        propagation=_WITH_LOOPS,
        message=of("tensor_paths", mix_first=False, keep_parity=False, basis="gaussians", count=16),
        mix="sum",
        ego="none",
        update="norm_gate",
        defaults=_NARROW,
        departure="The filters fade to a cutoff. The nonlinearity scales a tensor, where the authors' code scales its "
        "direction. It takes three layers to tell mirror images apart.",
    ),
    geometric(
        "se3_transformer",
        "Fuchs et al., 2020",
        source="FabianFuchsML/se3-transformer-public",
        domain=_TENSORS,
        channels="heads",
        propagation="tensor_attention",
        message="tensor_kernel",
        mix="concat_tensors",
        ego="identity",
        update="norm_nonlinearity",
        defaults=SMOOTH | {"hidden": 8, "heads": 2},  # Each edge has a matrix for each of 19 paths.
        departure="The form with linear self-interaction. Lengths are softened near zero, and the radial functions "
        "read no edge features.",
    ),
    geometric(
        "nequip",
        "Batzner et al., 2022",
        source="nequip ConvNetLayer",
        domain=of("points", carry="parity_tensors"),
        channels="one",
        propagation=of("adjacency", share=_MEAN_DEGREE**-0.5),
        message="tensor_paths",
        mix="sum",
        ego=of("by_element", append="gates"),
        update="scalar_gate",
        defaults=_NARROW,
        departure="The frequencies are fixed, and sums are scaled for a mean degree of 16, whatever the data's.",
    ),
    geometric(
        "mace",
        "Batatia et al., 2022",
        source="mace-torch MACE",
        domain=_TENSORS,
        channels="one",
        propagation=of("adjacency", share=1 / _MEAN_DEGREE),
        message="tensor_paths",
        mix="sum",
        ego=of("by_element", append="elements"),
        update="symmetric_powers",
        defaults=SMOOTH | {"hidden": 12, "jumping": "concat"},
        departure="The correlation order is 3. Sums are scaled for a mean degree of 16, whatever the data's.",
    ),
    geometric(
        "so3net",
        "Schuett et al., 2023",
        source="schnetpack SO3net",
        domain=_TENSORS,
        channels="one",
        propagation="cutoff",
        message="filtered_tensors",
        mix="sum",
        ego="identity",
        update="tensor_square",
        defaults=_NARROW,
    ),
    geometric(
        "segnn",
        "Brandstetter et al., 2022",
        source="RobDHess/Steerable-E3-GNN",
        domain=_TENSORS,
        channels="one",
        propagation=["adjacency", "mean"],
        message=["steerable_mlp", "harmonics"],
        mix=of("concat", groups="stack"),
        ego="identity",
        update="steerable_mlp",
        defaults=_NARROW,
        departure="The form with no norm, in which a node's attribute is the mean of its edges'. The embedding is "
        "linear.",
    ),
    geometric(
        "equiformer",
        "Liao and Smidt, 2023",
        source="atomicarchitects/equiformer",
        stages=[
            _stage(propagation="adjacency", message="weighted_harmonics", ego="identity", update="sum"),
            _stage(
                None,
                channels="heads",
                propagation="message_attention",
                message="nonlinear_tensor_product",
                mix="concat_tensors",
                ego="identity",
                update="tensor_feed_forward",
            ),
        ],
        defaults=_NARROW,
        departure="The SE(3) form, with nonlinear messages. The Gaussians are fixed, and the radial MLPs have no norm.",
    ),
    geometric(
        "tensornet",
        "Simeon and De Fabritiis, 2023",
        source="torchmd-net TensorNet",
        stages=[
            _stage(
                propagation=_WITH_LOOPS,
                message=of("weighted_harmonics", layers=1, ends=True, basis="exponential"),
                update="scaled_matrices",
            ),
            _stage(None, propagation=_WITH_LOOPS, message="matrix_product", ego="identity", update="matrix_polynomial"),
            _stage(propagation="identity", message="identity", update="matrix_norms"),
        ],
        defaults=_NARROW,
        departure="The O(3) form. A matrix is stored as the nine components of its three parts.",
    ),
    geometric(
        "allegro",
        "Musaelian et al., 2023",
        source="nequip-allegro Allegro_Module",
        stages=[
            _stage(1, "edge_tensors", propagation="identity", message="edge_harmonics", ego="identity", update="sum"),
            _stage(
                None,
                "edge_tensors",
                propagation="shared_target",
                message="edge_harmonics",
                ego="identity",
                update="edge_tensor_product",
            ),
        ],
        defaults=_NARROW,
        departure="The tensors have the harmonics' own parities, and the two-body MLP has one layer. The scalars have "
        "the paper's residual, where the authors' later code concatenates them.",
    ),
]
