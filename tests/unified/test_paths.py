"""Meta-paths: which a schema suggests, those that a user names, and attention over very many walks."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.unified.references import REFERENCES
from tests.unified.samples import RELATIONS, model_for, sample
from tests.unified.test_references import assert_equals
from unified import Adjacency, Graph, LayerError, Model, ModelConfig, Schema
from unified.graph.paths import list_atomic_routes, list_round_trips

MOVIES = Schema(
    ("movie", "actor", "director"),
    (
        ("movie", "stars", "actor"),
        ("actor", "rev_stars", "movie"),
        ("movie", "by", "director"),
        ("director", "rev_by", "movie"),
    ),
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def spell(paths):
    return {"-".join([path[0][0], *(relation[2] for relation in path)]) for path in paths}


def test_a_schema_suggests_round_trips_and_routes():
    trips = {"movie-actor-movie", "movie-director-movie", "actor-movie-actor", "director-movie-director"}
    assert spell(list_round_trips(MOVIES)) == trips
    routes = {"actor-movie", "director-movie", "actor-movie-director", "director-movie-actor"}
    assert spell(list_atomic_routes(MOVIES)) == routes


@pytest.mark.parametrize("relations", [MOVIES.relations, MOVIES.relations[:1]], ids=["reverses", "one way"])
def test_han_reads_two_hops_on_any_graph(relations):
    assert Model("han", 4, 2, replace(MOVIES, relations=relations)).hops == [2]


@pytest.mark.parametrize("name", ["han", "magnn"])
def test_named_paths_of_any_length_count_every_walk(name):
    paths = [(0,), (2,), (0, 1), (2, 0, 3), (1, 2, 2, 0)]
    channels = {"name": "meta_paths", "heads": True, "paths": [[RELATIONS[r][1] for r in path] for path in paths]}
    reference = REFERENCES[name]
    changes = {"compute": partial(reference.compute, paths=paths), "adapt": lambda given: given}
    assert_equals(name, replace(reference, settings={"layer": {"channels": channels}}, **changes))


def test_heat_does_without_edge_features():
    assert_equals("heat", replace(REFERENCES["heat"], adapt=lambda given: given))


def test_the_walks_through_a_hub_are_not_listed():
    """20,000 movies of one director have 400 million walks between them. Their scores lie far apart."""
    count = 20_000
    movies, director = torch.arange(count), torch.zeros(count)
    relations = {
        ("movie", "by", "director"): Adjacency.of(movies, director, count, 1),
        ("director", "rev_by", "movie"): Adjacency.of(director, movies, 1, count),
    }
    graph = Graph.of({"movie": count, "director": 1}, relations)
    model = Model(ModelConfig(name="han", hidden=4, heads=1), 4, None, graph.schema).eval()
    layer = model.layers[0]
    h = {"movie": 30 * torch.randn(count, 4), "director": torch.zeros(1, 4)}
    sent = layer.message[0].map(h["movie"])[:, 0]
    of_src, of_dst = sent @ layer.propagation[0].src[1, 0], sent[:50] @ layer.propagation[0].dst[1, 0]
    expected = (torch.nn.functional.leaky_relu(of_dst[:, None] + of_src, 0.2).softmax(1) @ sent).relu()
    torch.testing.assert_close(layer(graph, h)["movie"][:50], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "slots", "message"),
    [
        ("han", {"channels": {"name": "meta_paths", "paths": [["x", "y"]]}}, "'x' ends at 'b', and 'y' starts at 'a'"),
        ("han", {"channels": {"name": "meta_paths", "paths": [["w"]]}}, "'w' names 0 of the graph's relations"),
        ("han", {"propagation": "mean"}, "does not follow a chain of relations"),
        ("han", {"message": "rotation"}, "for every node of a walk"),
        ("hpn", {"domain": {"name": "typed_nodes", "self_loops": True}}, "the graph's own nodes and edges"),
        ("sehgnn", {"domain": {"name": "typed_nodes", "shared": True}}, "weights for each node type"),
        ("sehgnn", {"channels": {"name": "meta_paths", "paths": "all", "longest": 8}}, "over 256 meta-paths"),
    ],
)
def test_what_cannot_be_built_is_refused(name, slots, message):
    with pytest.raises(LayerError, match=message):
        model_for(name, sample(name), layer=slots)
