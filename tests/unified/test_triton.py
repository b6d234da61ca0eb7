"""The Triton kernels against the CPU backend: on a GPU if there is one, and otherwise in Triton's interpreter."""

import sys
from dataclasses import replace

import pytest
import torch

from tests.jobs import finish, start, ugnn
from tests.unified.primitives import ATTENTION, assert_same, attention_case, uneven_edges
from tests.unified.samples import model_for, randomized, sample
from unified import Score, ops

pytest.importorskip("triton")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytestmark = [pytest.mark.gpu] if DEVICE.type == "cuda" else []


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_as_on_a_cpu(primitive, edges, inputs):
    with ops.use_backend("triton"):
        found = primitive(replace(edges).to(DEVICE), *(tensor.to(DEVICE) for tensor in inputs)).cpu()
    assert_same(found, primitive(edges, *inputs), [tensor for tensor in inputs if tensor.requires_grad])


@pytest.mark.parametrize("width", [1, 20, 130])
@pytest.mark.parametrize(("heads", "weight"), [(2, None), (2, (90,)), (2, (90, 2)), (1, (90, 3))])
def test_aggregate(width, heads, weight):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((11, heads, width), weight) if shape]
    assert_as_on_a_cpu(ops.aggregate, uneven_edges(), inputs)
    if weight:
        assert_as_on_a_cpu(ops.aggregate, uneven_edges(), [*inputs, torch.randn(6), torch.randn(11), torch.randn(6)])


def test_edge_dot():
    assert_as_on_a_cpu(ops.edge_dot, uneven_edges(), [torch.randn(n, 2, 130, requires_grad=True) for n in (11, 6)])


@pytest.mark.parametrize("case", ATTENTION, ids=str)
def test_attention(case):
    edges, score, _, inputs = attention_case(*case)
    names = [name for name in Score._fields[:4] if getattr(score, name) is not None]

    def attend(edges, values, *parts):
        return ops.attend(edges, Score(**dict(zip(names, parts, strict=True))), values)

    assert_as_on_a_cpu(attend, edges, inputs)


def test_dropout_of_attention():
    edges, score, values, inputs = attention_case("additive", 2, 1, 9, False, device=DEVICE)
    results = []
    for backend in ("triton", "native"):
        torch.manual_seed(1)
        with ops.use_backend(backend):
            results.append(ops.attend(edges, score, values, 0.4))
    assert_same(*results, inputs)


@pytest.mark.parametrize("name", ["sage", "gcn", "gat", "gatv2", "unimp"])
def test_models(name):
    given = sample(name)
    model, x = randomized(model_for(name, given)).float(), given.x.float().requires_grad_()
    graph = replace(given, feat=given.feat.float()).graph()
    expected = model(graph, x)
    gradient = torch.autograd.grad(expected.square().sum(), x)
    with ops.use_backend("triton"):
        found = model.to(DEVICE)(graph.to(DEVICE), x.to(DEVICE)).cpu()
    torch.testing.assert_close(
        (found, torch.autograd.grad(found.square().sum(), x)), (expected, gradient), atol=1e-4, rtol=1e-4
    )


def test_every_kernel_compiles_for_sm_90(tmp_path):
    (result,) = finish(
        start(
            [sys.executable, "-m", "tests.unified.compile_triton"], TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)
        )
    )
    assert set(result.stdout.split()) == {"sum_rows", "dot", "attend", "softmax_backward", "slopes"}


def test_it_is_not_the_default_and_is_refused_without_a_gpu(store, tmp_path):
    assert ops.choose_backend(torch.device("cuda"))[0] != "triton"
    given = f"store={store}", f"run={tmp_path}", "backend=triton", "device=cpu"
    assert "backend=triton needs a CUDA device" in ugnn("train", *given, ok=False, TRITON_INTERPRET="0").stderr
