"""`backend=torch` has second derivatives, and every other backend refuses them by that key's name."""

import importlib.util
from dataclasses import replace

import pytest
import torch
from torch.autograd import grad, gradcheck, gradgradcheck

from tests.architectures import each_architecture
from tests.unified.primitives import uneven_edges
from tests.unified.samples import model_for, needs_dgl, randomized, sample
from unified import ZOO, LayerError, Score, ops
from unified.ops import affine as affine_module
from unified.ops.affine import Product, affine, by_head, dropout, linear

EDGES, SRC, DST = 20, (11, 2, 3), (6, 2, 3)
SPARSE = {
    "aggregate": (ops.aggregate, [SRC, (EDGES, 2), (6,), (11,), (6,)]),
    "aggregate unweighted": (ops.aggregate, [SRC]),
    "edge_score": (ops.edge_score, [SRC, DST]),
    "edge_dot": (ops.edge_dot, [SRC, DST]),
    "edge_softmax": (ops.edge_softmax, [(EDGES, 2)]),
    "maximum": (ops.maximum, [SRC]),
    "at_sources": (ops.at_sources, [SRC]),
    "at_targets": (ops.at_targets, [DST]),
    "attend dot": (lambda edges, values, *ends: ops.attend(edges, Score(*ends), values), [SRC, SRC, DST]),
    "attend additive": (
        lambda edges, values, *parts: ops.attend(edges, Score(*parts), values, 0.3),
        [SRC, SRC, DST, (2, 3), (EDGES, 2)],
    ),
}
DENSE = {
    "affine": (
        lambda _, x, weight, addend, bias: affine([Product(x, weight)], [addend], bias, "elu", 0.3),
        [(5, 3), (4, 3), (5, 4), (4,)],
    ),
    "linear": (lambda _, *inputs: linear(*inputs), [(5, 3), (4, 3), (4,)]),
    "by_head": (lambda _, *inputs: by_head(*inputs), [(5, 2, 3), (2, 4, 3)]),
    "dropout": (lambda _, x: dropout(x, 0.3), [(5, 3)]),
}
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")


def prepare(name, dtype=torch.double, device="cpu"):
    """A primitive as a function of its tensors, with the same dropout mask in every call, and those tensors."""
    torch.manual_seed(0)
    primitive, shapes = (SPARSE | DENSE)[name]
    edges = uneven_edges(EDGES, device)

    def function(*inputs):
        torch.default_generator.manual_seed(1)
        return primitive(edges, *inputs)

    return function, [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("name", SPARSE | DENSE)
def test_gradgradcheck(name):
    function, inputs = prepare(name)
    with ops.use_backend("torch"):
        assert gradcheck(function, inputs, fast_mode=True) and gradgradcheck(function, inputs, fast_mode=True)


def penalty_gradients(function, inputs):
    """The first gradient's own incoming gradient is constant, which is where `once_differentiable` stays silent."""
    slopes = grad(function(*inputs).sum(), inputs, create_graph=True)
    loss = sum((slope * tensor).square().sum() for slope, tensor in zip(slopes, inputs, strict=True))
    return grad(loss, inputs)


@pytest.mark.parametrize(
    "backend", ["native", pytest.param("dgl", marks=needs_dgl), pytest.param("triton", marks=needs_triton)]
)
@pytest.mark.parametrize("name", SPARSE)
def test_other_backends_give_the_same_terms_or_name_the_key(name, backend):
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    function, inputs = prepare(name, device=device)
    with ops.use_backend("torch"):
        expected = penalty_gradients(function, inputs)
    with ops.use_backend(backend):
        try:
            torch.testing.assert_close(penalty_gradients(function, inputs), expected)
        except LayerError as error:
            assert "backend=torch" in str(error)


@pytest.mark.parametrize("name", DENSE)
def test_the_dense_kernel_is_refused_or_left_out(name, monkeypatch):
    monkeypatch.setattr(affine_module, "HOLDS_TILE", True)
    for limit in ("_MIN_ROWS", "_MIN_WORK", "_MIN_COLUMNS"):
        monkeypatch.setattr(affine_module, limit, 0)
    function, inputs = prepare(name, torch.float32)
    with pytest.raises(LayerError, match="backend=torch"):
        penalty_gradients(function, inputs)
    with ops.use_backend("torch"):
        assert all(gradient.abs().max() > 0 for gradient in penalty_gradients(function, inputs))


@each_architecture()
def test_a_loss_on_gradients_equals_finite_differences(name):
    """On forces for the geometric architectures, and as a penalty on the features' gradient for the others."""
    torch.manual_seed(0)
    given = sample(name, nodes=8, edges=20, width=5, loops=False)
    model = randomized(model_for(name, given), 0.3)
    field = "pos" if ZOO[name].family == "geometric" else "x"
    target = torch.randn_like(getattr(given, field))
    scale = given.run(model).detach().abs().max()  # Some outputs are so large that their sine would be noise.

    def loss(create_graph):
        moved = getattr(given, field).clone().requires_grad_()
        energy = (replace(given, **{field: moved}).run(model) / scale).sin().sum()
        (slope,) = grad(energy, moved, create_graph=create_graph)
        return (-slope - target).square().mean()

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    directions = [torch.randn_like(weight) for weight in weights]

    def loss_after(step):
        for weight, direction in zip(weights, directions, strict=True):
            weight.data += step * direction
        return float(loss(False))

    with ops.use_backend("torch"):
        gradients = grad(loss(True), weights, materialize_grads=True)
        expected = (loss_after(1e-6) - loss_after(-2e-6)) / 2e-6
    found = sum(float((gradient * direction).sum()) for gradient, direction in zip(gradients, directions, strict=True))
    assert abs(expected) > 1e-6 and found == pytest.approx(expected, rel=1e-4, abs=1e-8)
    if field == "pos":
        with pytest.raises(LayerError, match="backend=torch"):
            loss(True)
