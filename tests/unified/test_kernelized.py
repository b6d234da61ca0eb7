"""Kernelized attention: against softmax, in half precision, in batches, and across ranks."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from tests.unified.references.transformer.large_graphs import nodeformer_attention
from tests.unified.samples import HEADS, WIDTH, Weights, randomized, sample
from unified import FEATURE_MAPS, Graph, LayerError, LayerSpec, Model, ModelConfig, UnifiedLayer, collect_losses

every_map = pytest.mark.parametrize("features", FEATURE_MAPS.classes)


def attention(features, **options):
    propagation = {"name": "kernelized", "features": features, **options}
    return UnifiedLayer(
        LayerSpec.of(channels="heads", propagation=propagation, mix="concat", update="sum"), 8, 16, heads=2
    )


def no_edges(count, batch=None):
    return Graph.from_edges(*torch.empty(2, 0, dtype=torch.long), count, batch=batch)


def test_the_error_against_softmax_falls_as_features_are_added():
    errors = []
    for count in (8, 64, 512, 4096):
        total = 0
        for seed in range(8):
            torch.manual_seed(seed)
            x, layer = 0.5 * torch.randn(100, 8), attention("positive", count=count)
            q, k, v = (
                part(x).transpose(0, 1)
                for part in (layer.propagation[0].query, layer.propagation[0].key, layer.message[0].map)
            )
            exact = torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(0, 1).flatten(1)
            total += (layer(no_edges(100), x) - exact).norm() / exact.norm()
        errors.append(total.item() / 8)
    assert all(after < 0.6 * before for before, after in pairwise(errors)) and errors[-1] < 0.05


def test_random_features_are_orthogonal_and_follow_the_step():
    def drawn(*steps):
        torch.manual_seed(0)
        model = Model(ModelConfig(name="performer", hidden=32, layers=1), 4, 2)
        for step in steps:
            torch.rand(step + 1)  # Ranks differ in what else they draw.
            model.set_step(step)
        return model.layers[-1].propagation[0].projection

    products = drawn()[:8] @ drawn()[:8].T
    torch.testing.assert_close(products, products.diag().diag(), atol=1e-5, rtol=0)
    assert torch.equal(drawn(0, 1, 999), drawn()) and torch.equal(drawn(0, 1000, 1001), drawn(1000))
    assert not torch.equal(drawn(1000), drawn())


def test_gumbel_noise_samples_keys_by_their_weights():
    """Near zero temperature a sample is one key, so the mean over samples is attention with equal weights."""
    torch.manual_seed(0)
    layer, x = attention("gumbel", temperature=0.01, samples=4000, count=4), torch.randn(5, 8)
    for projection in (layer.propagation[0].query, layer.propagation[0].key):
        torch.nn.init.zeros_(projection.weight)
    values = layer.message[0].map(x).flatten(1)
    torch.testing.assert_close(layer(no_edges(5), x), values.mean(0).expand(5, -1), atol=0.06, rtol=0)
    layer.propagation[0].feature_map.gumbel_samples = 1
    assert (layer(no_edges(5), x)[0, :8] - values[:, :8]).abs().amax(1).min() < 1e-2


@every_map
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [0, 1, 30])
def test_100_000_nodes_are_finite_in_half_precision(features, scale, dtype):
    torch.manual_seed(0)
    layer, x = (
        attention(features, count=8, samples=1).to(dtype),
        (scale * torch.randn(100_000, 8)).to(dtype).requires_grad_(),
    )
    out = layer(no_edges(len(x)), x)
    out.float().mean().backward()
    assert all(t.isfinite().all() for t in [out, x.grad, *(p.grad for p in layer.parameters())])


def test_positive_features_stay_exact_where_their_exponentials_underflow():
    torch.manual_seed(0)
    layer, x = attention("positive").double(), 30 * torch.randn(20, 8).double()
    own = layer.propagation[0]
    q, k = (
        (y @ own.projection.T - y.square().sum(2, keepdim=True) / 2)
        for y in (own.query(x) / 8**0.25, own.key(x) / 8**0.25)
    )
    assert k.min() < -1000
    shares = (q[:, None] + k).logsumexp(3).softmax(1)
    torch.testing.assert_close(
        layer(no_edges(20), x), torch.einsum("ijk,jkd->ikd", shares, layer.message[0].map(x)).flatten(1)
    )


@every_map
def test_three_nodes_beside_five_hundred(features):
    layer, x = attention(features).eval(), torch.randn(503, 8)
    together = layer(no_edges(503, torch.tensor([0] * 3 + [2] * 500)), x)
    torch.testing.assert_close(together, torch.cat([layer(no_edges(3), x[:3]), layer(no_edges(500), x[3:])]))


@every_map
def test_sums_over_two_ranks_equal_those_over_one(features):
    class Other:
        """Plays a second rank, whose summary is known."""

        def __init__(self, summary=None):
            self.summary = summary

        def stack(self, values):
            self.summary = values if self.summary is None else self.summary
            return torch.stack([values, self.summary])

        def sum(self, values):
            return self.stack(values).sum(0)

    layer, x, other = attention(features).double().eval(), 3 * torch.randn(30, 8).double(), Other()
    for rows in (x[10:], x[:10]):
        graph = no_edges(len(rows))
        found = layer(replace(graph, population=replace(graph.population, peers=other)), rows)
    torch.testing.assert_close(found, layer(no_edges(30), x)[:10])


def test_the_edge_loss_is_the_log_likelihood_of_the_edges_under_the_attention():
    torch.manual_seed(0)
    given, layer = sample("nodeformer"), randomized(UnifiedLayer("nodeformer", WIDTH, WIDTH, heads=HEADS)).train()
    with collect_losses() as losses:
        layer(given.graph(), given.x)
    log_attention = torch.stack(nodeformer_attention(Weights(layer), given.x)).log().mean(0)
    likelihood = (given.matrix() * log_attention).sum(1) / given.matrix().sum(1).clamp(min=1)
    expected = -layer.propagation[0].edge_loss * likelihood.mean()
    torch.testing.assert_close(losses.total(), expected.float())
    key = layer.propagation[0].key.weight
    torch.testing.assert_close(*(torch.autograd.grad(loss, key) for loss in (losses.total(), expected)))
    with pytest.raises(LayerError, match="needs a feature map that gives logarithms"):
        UnifiedLayer(LayerSpec.of(propagation={"name": "kernelized_with_edges", "edge_loss": 1}), 8, 8)
