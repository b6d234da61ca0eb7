import pytest
import torch

from tests.unified.primitives import assert_same
from unified.ops import affine as module
from unified.ops.affine import Product, affine, linear
from unified.ops.cpu import affine as kernels
from unified.ops.cpu import dense

FUNCTIONS = {"none": lambda x: x, "relu": torch.relu, "elu": torch.nn.functional.elu}


@pytest.fixture(autouse=True)
def our_products(monkeypatch):
    """They are correct on any processor, and chosen only where they are fast."""
    torch.manual_seed(0)
    monkeypatch.setattr(module, "HOLDS_TILE", True)


def random(*shape):
    return (torch.randn(shape) / shape[-1] ** 0.25).requires_grad_()


def relu_dropout(x, other, bias, rate):
    return affine([], [x] if other is None else [x, other], bias, "relu", rate)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("rows", "depth", "width"), [(1001, 100, 256), (2003, 601, 17), (70_001, 1, 65), (257, 300, 300)]
)
def test_products_of_awkward_sizes_equal_torchs_in_float64(rows, depth, width, threads):
    torch.set_num_threads(threads)
    x, weight, bias = inputs = random(rows, depth), random(width, depth), random(width)
    out = linear(x, weight, bias)
    assert "Affine" in out.grad_fn.next_functions[0][0].name()
    assert_same(out, (x.double() @ weight.double().T + bias).float(), inputs)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_several_products_with_heads_and_addends_under_their_own_mask(function, rate):
    heads, weight, fixed, other = random(1500, 3, 70), random(72, 70), torch.randn(1500, 100)[:, 1:], random(72, 99)
    *addends, bias = random(1500, 72), random(1500, 72), random(1500, 72), random(72)
    out = affine([Product(heads, weight), Product(fixed, other)], addends, bias, function, rate)
    by_head = torch.cat([heads[:, k] @ own.T for k, own in enumerate(weight.chunk(3))], 1)
    total = by_head + fixed @ other.T + sum(addends) + bias
    plain = FUNCTIONS[function](total)
    assert float((out[plain != 0] == 0).float().mean()) == pytest.approx(rate, abs=0.01)
    assert_same(out, plain * (out != 0) / (1 - rate), [heads, weight, other, *addends, bias])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("function", "rate"), [("relu", 0.0), ("relu", 0.5), ("elu", 0.6), ("none", 0.7)])
@pytest.mark.parametrize(("heads", "depth", "width"), [(1, 100, 256), (1, 256, 70), (3, 131, 51), (2, 200, 258)])
def test_gradients_that_skip_zeros_equal_torchs(heads, depth, width, function, rate, threads, monkeypatch):
    torch.set_num_threads(threads)
    monkeypatch.setattr(kernels, "_MAX_SPARSE_COST", 0.9)
    monkeypatch.setattr(kernels, "_MIN_SPARSE_ROWS", 0)
    monkeypatch.delattr(dense, "backward")
    x, weight, other, other_weight = (
        random(1301, heads, depth),
        random(width, depth),
        random(1301, 64),
        random(width, 64),
    )
    addend, bias = random(1301, width), random(width)
    out = affine([Product(x, weight), Product(other, other_weight)], [addend], bias, function, rate)
    by_head = torch.cat([x[:, k] @ own.T for k, own in enumerate(weight.chunk(heads))], 1)
    plain = FUNCTIONS[function](by_head + other @ other_weight.T + addend + bias)
    assert_same(out, plain * (out != 0) / (1 - rate), [x, weight, other, other_weight, addend, bias])


@pytest.mark.parametrize("has_instructions", [False, True])
def test_bfloat16_is_used_only_where_the_processor_has_it(has_instructions, monkeypatch):
    monkeypatch.setattr(module, "HAS_BFLOAT16", has_instructions)
    x, weight = random(1000, 100), random(64, 100)
    with torch.autocast("cpu", torch.bfloat16):
        out = linear(x, weight)
    assert out.dtype == (torch.bfloat16 if has_instructions else torch.float32)
    torch.testing.assert_close(out.float(), x @ weight.T, rtol=0, atol=0.05 if has_instructions else 1e-4)


def test_terms_that_do_not_fit_are_refused():
    with pytest.raises(RuntimeError, match="do not fit"):
        affine([Product(random(1000, 100), random(64, 99))])
    with pytest.raises(RuntimeError, match="do not fit"):
        affine([Product(random(1000, 100), random(64, 100))], [random(999, 64)])


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_fused_activation_equals_torch_under_its_own_mask(rate):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((4000, 35), (4000, 35), (35,))]
    out, plain = relu_dropout(*inputs, rate), sum(inputs).relu()
    kept = out != 0
    expected = plain * kept / (1 - rate)
    torch.testing.assert_close(out, expected, atol=1e-5, rtol=1e-4)
    for share in (kept.sum(0) / (plain > 0).sum(0)).tolist():
        assert share == pytest.approx(1 - rate, abs=0.07)
    direction = torch.randn_like(out)
    for ours, theirs in zip(*(torch.autograd.grad(y, inputs, direction) for y in (out, expected)), strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4)


def test_dropout_follows_the_seed_and_not_the_threads():
    def mask(seed, threads):
        torch.manual_seed(seed)
        torch.set_num_threads(threads)
        return relu_dropout(torch.ones(20_000, 64), None, torch.zeros(64), 0.5)

    assert torch.equal(mask(1, 1), mask(1, 3))
    assert not torch.equal(mask(1, 1), mask(2, 1))
    assert len(mask(1, 1).unique(dim=0)) == 20_000


@pytest.mark.parametrize("function", FUNCTIONS)
def test_fused_activation_does_not_hide_nan(function):
    assert affine([], [torch.full((1, 40), torch.nan)], None, function, 0.5).isnan().all()
