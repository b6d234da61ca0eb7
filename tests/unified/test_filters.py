"""What the references of the spectral family do not reach: approximations, ties, signs and responses."""

import networkx as nx
import numpy as np
import pytest
import torch

from tests.unified.samples import randomized
from unified import REWIRINGS, Graph, LayerError, LayerSpec, Schema, UnifiedLayer
from unified.analysis.response import responses


def rewire(plain, **choice):
    """Returns the rewired graph as a matrix."""
    graph = Graph.from_edges(*torch.tensor(list(plain.to_directed().edges)).T, len(plain))
    edges = REWIRINGS.build(choice, Schema())(graph).edges
    return torch.zeros(len(plain), len(plain)).index_put((edges.targets, edges.sources), edges.data["weight"]).double()


def test_pushed_pagerank_is_below_the_exact_one_by_at_most_epsilon_for_each_edge():
    plain = nx.karate_club_graph()
    a = torch.tensor(nx.to_numpy_array(plain, weight=None))
    exact = 0.25 * torch.linalg.inv(torch.eye(34) - 0.75 * a / a.sum(1, keepdim=True))
    missing = exact - rewire(plain, name="pagerank", top=34, epsilon=1e-3)
    assert missing.min() > -1e-7 and missing.max() > 1e-4 and (missing <= 1e-3 * a.sum(0)).all()


@pytest.mark.parametrize("name", ["pagerank", "heat"])
@pytest.mark.parametrize(("leaves", "kept"), [(6, 7), (40, 1)])
def test_entries_that_tie_stay_or_go_together(name, leaves, kept):
    assert rewire(nx.star_graph(leaves), name=name, top=3)[0].count_nonzero() == kept


@pytest.mark.parametrize("name", ["msgnn", "simpa"])
def test_a_sign_is_that_of_the_weight_or_of_the_first_feature(name):
    torch.manual_seed(0)
    src, dst = torch.randint(10, (2, 40))
    weight, x = torch.randn(40).double(), torch.randn(10, 4).double()
    slots = {"channels": "hops", "propagation": {"name": "signed_paths", "to": "enemies"}}
    layer = randomized(UnifiedLayer(LayerSpec.of(**slots) if name == "simpa" else name, 4, 4))
    by_weight = layer(Graph.from_edges(src, dst, 10, weight), x)
    torch.testing.assert_close(layer(Graph.from_edges(src, dst, 10, weight.abs(), feat=weight[:, None]), x), by_weight)
    assert not torch.allclose(layer(Graph.from_edges(src, dst, 10, weight.abs()), x), by_weight)


def test_a_bank_has_a_response_for_each_band():
    frequencies = np.linspace(0, 2, 5)
    half = frequencies / 2
    found = [about["response"] for about in responses(UnifiedLayer("bwgnn", 4, 4), frequencies)]
    np.testing.assert_allclose(found, [3 * (1 - half) ** 2, 6 * half * (1 - half), 3 * half**2], atol=1e-12)


def test_unstable_steps_of_heat_are_refused():
    with pytest.raises(LayerError, match="raise the degree"):
        UnifiedLayer(LayerSpec.of(channels="hops", propagation={"name": "polynomial", "coefficients": "heat"}), 4, 4)
