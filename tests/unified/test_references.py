"""Every architecture equals an independent reference, in outputs and gradients."""

import importlib.util
from dataclasses import replace

import pytest
import torch

from tests.architectures import NAMES, each_architecture
from tests.unified.references import REFERENCES
from tests.unified.references.registry import ORACLE_PACKAGES
from tests.unified.samples import BACKENDS, HEADS, WIDTH, Weights, model_for, randomized, sample
from unified import ZOO, ModelConfig, UnifiedLayer, ops

VARIANTS = [
    ("ed_hnn", {"message": ["mlp", "pairwise"], "update": "mlp"}),
    ("rgcn", {"message": {"name": "relation_linear", "bases": 3}}),
    ("rgcn", {"message": {"name": "relation_linear", "blocks": 2}}),
    ("compgcn", {"message": {"name": "composition", "operation": "subtract", "carry": True}}),
    ("compgcn", {"message": {"name": "composition", "operation": "correlate", "carry": True}}),
]


@pytest.fixture(params=BACKENDS)
def backend(request):
    torch.manual_seed(0)
    with ops.use_backend(request.param):
        yield


def assert_same(ours, theirs, inputs):
    """`theirs` is computed from our own parameters, so the gradients can be compared one for one."""
    assert ours.abs().max() > 0.05
    close = {"atol": 1e-5, "rtol": 1e-5 if ours.abs().max() > 10 else 0}
    torch.testing.assert_close(ours, theirs, **close)
    direction, inputs = torch.randn_like(ours), [tensor for tensor in inputs if tensor.requires_grad]
    gradients = [torch.autograd.grad(out, inputs, direction) for out in (ours, theirs)]
    torch.testing.assert_close(*gradients, **close)
    assert gradients[0][0].abs().max() > 1e-3


def assert_layer_equals(name, reference):
    assert not ZOO[name].stages, "the reference of an architecture with stages is of the whole model"
    given = reference.adapt(sample(name, width=reference.width, loops=reference.loops))
    x = given.x.requires_grad_()
    spec = ModelConfig(name=name, **reference.settings).spec
    layer = UnifiedLayer(spec, x.shape[1], WIDTH, heads=HEADS, schema=given.graph().schema)
    reference.prepare(randomized(layer, reference.std or 0.4))
    ours = given.joined(layer(given.graph(), given.by_type(x), given.by_type(x.flip(1))))
    assert_same(reference.finish(ours), reference.compute(Weights(layer), given), [x, *layer.parameters()])


def assert_model_equals(name, reference):
    given = reference.adapt(sample(name, nodes=11, edges=30, width=reference.width, loops=reference.loops))
    model = model_for(name, given, **{"layers": 2} | reference.settings)
    reference.prepare(randomized(model, reference.std or 0.3))
    given = replace(given, x=given.x.requires_grad_(), pos=None if given.pos is None else given.pos * 1.2)
    weights = [weight for key, weight in model.named_parameters() if not key.startswith("readout.")]
    ours = reference.finish(given.run(model.embed))
    assert_same(ours, reference.compute(Weights(model), given), [given.x, *weights])


def assert_equals(name, reference):
    {"layer": assert_layer_equals, "model": assert_model_equals}[reference.of](name, reference)


def is_installed_apart(name):
    return name in REFERENCES and REFERENCES[name].package not in (None, "dgl")


@pytest.mark.architecture
def test_every_architecture_has_the_kind_of_reference_that_the_catalogue_says():
    assert sorted(REFERENCES) == sorted(ZOO)
    assert {name: REFERENCES[name].is_oracle for name in NAMES} == {name: bool(ZOO[name].oracle) for name in NAMES}


@each_architecture(lambda name: not is_installed_apart(name), always=True)
def test_an_architecture_equals_its_reference(name, backend):
    if REFERENCES[name].package and not importlib.util.find_spec("dgl"):
        pytest.skip("DGL is not installed")
    assert_equals(name, REFERENCES[name])


@pytest.mark.oracles
@each_architecture(is_installed_apart, always=True)
def test_an_architecture_equals_an_oracle_that_is_installed_apart(name, backend):
    if not (ORACLE_PACKAGES / REFERENCES[name].package).exists():
        pytest.skip("`make test-oracles` installs this oracle")
    assert_equals(name, REFERENCES[name])


@pytest.mark.parametrize(("name", "slots"), VARIANTS, ids=str)
def test_another_form_of_an_architecture_equals_its_reference(name, slots, backend):
    assert_equals(name, replace(REFERENCES[name], settings=REFERENCES[name].settings | {"layer": slots}))
