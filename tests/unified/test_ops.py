from contextlib import nullcontext

import numpy as np
import pytest
import torch

from tests.unified.primitives import ATTENTION, assert_same, attention_by_loop, attention_case
from tests.unified.samples import needs_dgl
from unified import Adjacency, Graph, LayerError, ops, unplanned
from unified.ops import portable
from unified.ops.rows import Rows, row_addresses


@pytest.fixture(params=["native", "torch", "sparse", pytest.param("dgl", marks=needs_dgl)])
def backend(request):
    torch.manual_seed(0)
    with ops.use_backend(request.param):
        yield ops


def random_edges(nodes=9, count=30):
    return Graph.from_edges(torch.randint(nodes, (count,)), torch.randint(nodes - 1, (count,)), nodes).edges


@pytest.mark.parametrize("learned_scales", [False, True])
@pytest.mark.parametrize("weight_shape", [None, (30,), (30, 2)])
def test_aggregate_equals_a_loop_over_edges(backend, weight_shape, learned_scales):
    edges, x = random_edges(), torch.randn(9, 2, 3, dtype=torch.double, requires_grad=True)
    weight = weight_shape and torch.randn(weight_shape, dtype=torch.double, requires_grad=True)
    dst_scale, src_scale = (torch.randn(9, dtype=torch.double, requires_grad=learned_scales) for _ in range(2))
    expected = torch.zeros_like(x)
    for e, (j, i) in enumerate(zip(edges.sources, edges.targets, strict=True)):
        expected[i] += dst_scale[i] * src_scale[j] * x[j] * (1 if weight is None else weight[e].reshape(-1, 1))
    torch.testing.assert_close(backend.aggregate(edges, x, weight, dst_scale, src_scale), expected)
    assert torch.autograd.gradcheck(lambda *args: backend.aggregate(edges, *args), (x, weight, dst_scale, src_scale))


@pytest.mark.parametrize("width", [1, 4, 5, 16, 17, 63, 64, 100, 129])
@pytest.mark.parametrize(("heads", "weight_heads"), [(1, 1), (3, 3), (1, 3)])
def test_our_sums_equal_a_dense_product_at_the_ends_of_strips_and_groups(width, heads, weight_heads):
    dst = torch.repeat_interleave(torch.tensor([0, 1, 15, 16, 17, 32, 33, 0, 70]))
    edges = Adjacency.of(torch.randint(40, dst.shape), dst, 40, 9)
    x, weight = torch.randn(40, heads, width, requires_grad=True), torch.randn(len(dst), weight_heads)
    dst_scale, src_scale, own = torch.randn(9), torch.randn(40), torch.randn(9)
    matrices = torch.zeros(9, 40, weight_heads).index_put((dst, edges.sources), weight, accumulate=True)
    matrices = matrices * dst_scale[:, None, None] * src_scale[:, None] + (own[:, None] * torch.eye(9, 40))[..., None]
    expected = torch.einsum("ijk,jkc->ikc", matrices, x.expand(-1, weight_heads, -1))
    assert_same(ops.aggregate(edges, x, weight, dst_scale, src_scale, own), expected, [x])


def test_softmax_of_scores_equals_torch_for_each_destination(backend):
    edges = random_edges()
    src, dst = (torch.randn(9, 2, dtype=torch.double, requires_grad=True) for _ in range(2))

    def attention(src, dst):
        return backend.edge_softmax(edges, backend.edge_score(edges, src, dst).sin() + 1000)

    scores = (src[edges.sources] + dst[edges.targets]).sin()
    expected = torch.cat([run.softmax(0) for run in scores.split(edges.offsets.diff().tolist())])
    torch.testing.assert_close(attention(src, dst), expected)
    assert torch.autograd.gradcheck(attention, (src, dst))


def test_dot_and_maximum_equal_loops_over_edges(backend):
    edges = random_edges()
    src, dst = (torch.randn(9, 2, 3, dtype=torch.double, requires_grad=True) for _ in range(2))
    dots = [(src[j] * dst[i]).sum(1) for j, i in zip(edges.sources, edges.targets, strict=True)]
    torch.testing.assert_close(backend.edge_dot(edges, src, dst), torch.stack(dots))
    assert torch.autograd.gradcheck(lambda *ends: backend.edge_dot(edges, *ends), (src, dst))
    x, runs = src.flatten(1), edges.sources.split(edges.offsets.diff().tolist())
    torch.testing.assert_close(
        backend.maximum(edges, x), torch.stack([x[r].amax(0) if len(r) else 0 * x[0] for r in runs])
    )
    assert torch.autograd.gradcheck(lambda x: backend.maximum(edges, x), (x,))


@needs_dgl
def test_backends_agree_on_a_graph_large_enough_for_their_blocked_kernels():
    edges, x = random_edges(200_000, 600_000), torch.randn(200_000, 64, requires_grad=True)
    results = []
    for name in ("dgl", "native"):
        with ops.use_backend(name):
            out = ops.aggregate(edges, x)
            results.append((out, *torch.autograd.grad(out, x, x.detach())))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_ten_thousand_ones_sum_in_half_precision(dtype):
    edges = Graph.from_edges(torch.arange(1, 10_001), torch.zeros(10_000), 10_001).edges
    total = ops.aggregate(edges, torch.ones(10_001, 1, dtype=dtype))[0]
    assert total.dtype == dtype and total.item() == pytest.approx(10_000, rel=0.01)


@pytest.mark.parametrize("threads", [1, 3])
def test_rows_are_summed_in_place_on_any_number_of_threads(threads):
    torch.set_num_threads(threads)
    edges, pieces = (
        random_edges(5000, 100_000),
        [np.random.default_rng(i).random((2500, 20), np.float32) for i in (0, 1)],
    )
    order = np.random.default_rng(0).permutation(5000)
    rows = Rows(np.concatenate(list(map(row_addresses, pieces)))[order], 20, np.dtype(np.float32), pieces)
    x = torch.from_numpy(np.concatenate(pieces)[order])
    assert torch.equal(rows[:], x)
    torch.testing.assert_close(ops.aggregate(edges, rows), portable.aggregate(edges, x, None, [None] * 3))


def test_shapes_that_would_read_out_of_bounds_are_refused():
    with pytest.raises(LayerError, match="9 source nodes, but 8 rows"):
        ops.aggregate(random_edges(), torch.ones(8, 2))
    with pytest.raises(LayerError, match="weight"):
        ops.aggregate(random_edges(), torch.ones(9, 2), torch.ones(29))
    with pytest.raises(LayerError, match="outside 0 to 2"):
        Graph.from_edges(torch.tensor([3]), torch.tensor([0]), 3)


@pytest.mark.parametrize("width", [1, 3, 33, 150])
@pytest.mark.parametrize("tied", [False, True])
def test_own_rows_and_sources_that_all_heads_share(backend, width, tied):
    edges = random_edges(40, 300)
    x, weight = torch.randn(40, 1 if tied else 3, width, requires_grad=True), torch.randn(300, 3, requires_grad=True)
    dst, src, own = torch.randn(3, 40)
    matrices = torch.zeros(40, 40, 3).index_put((edges.targets, edges.sources), weight, accumulate=True)
    matrices = dst[:, None, None] * matrices * src[:, None] + own.diag()[..., None]
    expected = torch.einsum("ijk,jkd->ikd", matrices, x.expand(-1, 3, -1))
    assert_same(backend.aggregate(edges, x, weight, dst, src, own), expected, [x, weight])


@pytest.mark.parametrize("case", ATTENTION, ids=str)
def test_attention_equals_a_loop_over_destinations(backend, case):
    edges, score, values, inputs = attention_case(*case)
    assert_same(backend.attend(edges, score, values), attention_by_loop(edges, score, values), inputs)


def test_dropout_of_attention_is_torchs():
    edges, score, values, inputs = attention_case("additive", 3, 5, 20, True)
    results = []
    for way in (nullcontext, unplanned):
        torch.manual_seed(1)
        with way():
            results.append(ops.attend(edges, score, values, 0.4))
    assert_same(*results, inputs)
    assert not torch.allclose(results[0], ops.attend(edges, score, values))


def test_softmax_of_a_hub_and_of_scores_far_apart():
    edges = Graph.from_edges(torch.zeros(10**6), torch.zeros(10**6), 1).edges
    scores = torch.randn(10**6, 3) * torch.tensor([0.0, 1, 60])
    scores[5, 1] = -torch.inf
    torch.testing.assert_close(
        ops.edge_softmax(edges, scores), scores.double().softmax(0).float(), rtol=2e-5, atol=1e-30
    )
    scores[7, 2] = torch.nan
    assert ops.edge_softmax(edges, scores).isnan().all(0).tolist() == [False, False, True]


@pytest.mark.parametrize("form", ["dot", "additive"])
def test_attention_makes_no_row_of_features_for_an_edge(form):
    edges, score, values, inputs = attention_case(form, 2, 64, 64, False, count=20_000)
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.autograd.grad(ops.attend(edges, score, values).sum(), inputs)
    assert 20_000 * 4 <= max(event.self_cpu_memory_usage for event in profile.events()) < 20_000 * 4 * 16


def test_a_score_that_would_read_out_of_bounds_is_refused():
    edges, score, values, _ = attention_case("dot", 2, 4, 4, False)
    for wrong in ({"src": score.src[1:]}, {"src": None}, {"bias": score.bias[1:]}, {"vectors": torch.ones(2, 3)}):
        with pytest.raises(LayerError, match="score"):
            ops.attend(edges, score._replace(**wrong), values)
