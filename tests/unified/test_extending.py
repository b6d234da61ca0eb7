"""What users register besides a filling's own class, and what their fillings can declare."""

import copy

import numpy as np
import pytest
import torch
from numpy.polynomial import legendre

import unified
from tests.unified.samples import WIDTH, randomized, sample
from unified import LayerError, LayerSpec, Model, ModelConfig, UnifiedLayer
from unified.slots.registry import FILLINGS


@pytest.fixture(autouse=True)
def own_registries(monkeypatch):
    torch.manual_seed(0)
    for slot, classes in FILLINGS.items():
        monkeypatch.setitem(FILLINGS, slot, dict(classes))
    for registry in (unified.BASES, unified.COEFFICIENT_RULES, unified.FEATURE_MAPS):
        monkeypatch.setattr(registry, "classes", copy.copy(registry.classes))


def test_a_basis_and_a_coefficient_rule():
    @unified.BASES.register("legendre")
    class Legendre(unified.Basis):
        def recurrence(self, k):
            return (2 * k - 1) / k, 0, -(k - 1) / k

    @unified.COEFFICIENT_RULES.register("geometric")
    class Geometric(unified.CoefficientRule):
        def __init__(self, degree, *, ratio: float = 0.5, alpha: float = 1.0):
            super().__init__(degree)
            self.values = alpha * ratio ** np.arange(degree + 1)

        def initial_values(self):
            return self.values

    def spec(**options):
        propagation = {"name": "polynomial", "basis": "legendre", **options}
        return LayerSpec.of(
            channels={"name": "hops", "degree": 4}, propagation=propagation, message="identity", update="sum"
        )

    ring = torch.arange(9)
    index = torch.stack([torch.cat([ring, ring.roll(1)]), torch.cat([ring.roll(1), ring])])
    frequencies, vectors = torch.linalg.eigh((torch.eye(9).roll(1, 0) + torch.eye(9) + torch.eye(9).roll(-1, 0)) / 3)
    layer = UnifiedLayer(spec(coefficients={"name": "geometric", "ratio": "0.25"}, alpha=0.5), 9, 9)
    response = legendre.legval(frequencies.numpy(), 0.5 * 0.25 ** np.arange(5))
    torch.testing.assert_close(layer(index, vectors), vectors * torch.from_numpy(response).float())
    with pytest.raises(ValueError, match="geometric has no option 'rate'; its options: ratio, alpha"):
        spec(coefficients={"name": "geometric", "rate": 1})
    with pytest.raises(LayerError, match="computed in `basis: chebyshev`"):
        UnifiedLayer(spec(coefficients="bernstein"), 9, 9)


def test_a_feature_map():
    @unified.FEATURE_MAPS.register("softplus")
    class Softplus(unified.FeatureMap):
        def __init__(self, width, *, power: int = 1):
            super().__init__(width)
            self.power, self.scale = power, torch.nn.Parameter(torch.ones(width))

        def forward(self, x, projection):
            return torch.nn.functional.softplus(self.scale * x) ** self.power

    given, features = sample("gcn"), {"name": "softplus", "power": 2}
    spec = LayerSpec.of(propagation={"name": "kernelized", "features": features}, message="identity", update="sum")
    layer = randomized(UnifiedLayer(spec, WIDTH, WIDTH))
    kernel, scale = layer.propagation[0], dict(layer.named_parameters())["propagation.0.feature_map.scale"]
    query, key = ((scale * part(given.x)[:, 0]).exp().log1p() ** 2 for part in (kernel.query, kernel.key))
    torch.testing.assert_close(given.run(layer), torch.nn.functional.normalize(query @ key.T, 1, 1) @ given.x)


def test_fillings_fit_by_what_they_offer_and_not_by_name():
    @unified.filling("channels", "three_terms")
    class ThreeTerms(unified.Channels):
        count, offers = 3, frozenset({"polynomial_terms"})

        def __init__(self, shape):
            super().__init__()

    given, results = sample("gcn"), []
    for channels in ("three_terms", "hops"):
        spec = LayerSpec.of(channels=channels, propagation="polynomial", message="identity", update="sum")
        results.append(given.run(UnifiedLayer(spec, WIDTH, WIDTH)))
    assert torch.equal(*results)
    with pytest.raises(LayerError, match="it needs `hops` or `three_terms` there"):
        UnifiedLayer(LayerSpec.of(propagation="polynomial"), WIDTH, WIDTH)
    with pytest.raises(LayerError, match="has `only_with`; name in `requires`"):
        unified.filling("channels", "old")(type("Old", (ThreeTerms,), {"only_with": {"mix": ("sum",)}}))


def test_a_message_updates_the_edge_states():
    @unified.filling("message", "running")
    class Running(unified.EdgeMessage):
        edge_state_width = WIDTH

        def forward(self, incoming):
            states = incoming.edge_features().sum(1, keepdim=True) + incoming.at_sources(incoming.src)
            incoming.update_edge_states(states)
            return states[:, None]

    def model(propagation):
        layer = {"propagation": propagation, "message": "running", "update": "sum"}
        return Model(ModelConfig(layer=layer, hidden=WIDTH), WIDTH, None, given.graph().schema)

    given = sample("gcn")
    h, e = given.x, given.feat
    for _ in range(2):
        e = e.sum(1, keepdim=True) + h[given.src]
        h = torch.zeros_like(h).index_add(0, given.dst, e)
    torch.testing.assert_close(given.run(model("adjacency")), h)
    with pytest.raises(LayerError, match="this propagation adds or reverses some"):
        given.run(model("symmetric"))


def test_a_domain_names_the_parts_of_its_states():
    given = sample("painn")
    model = Model(ModelConfig(name="egnn", hidden=4), WIDTH, None, given.graph().schema).double()
    parts = model.domain.state_parts(4).split(model.encode(given.graph(), {"node": given.x})[1]["node"])
    torch.testing.assert_close(parts, {"scalars": model.encoders[0](given.x), "coordinates": given.pos})
