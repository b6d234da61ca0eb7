"""What holds for every architecture of the catalogue."""

from dataclasses import replace

import pytest
import safetensors.torch
import torch
from scipy.spatial.transform import Rotation

from tests.architectures import each_architecture, traits
from tests.unified.samples import WIDTH, batched, model_for, needs_dgl, randomized, sample
from unified import ZOO, Adjacency, Graph, LayerError, ops

every = each_architecture()
every_geometric = each_architecture(lambda name: traits(name)["symmetry"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_close(ours, expected):
    assert expected.std(0).max() > 1e-4
    torch.testing.assert_close(ours, expected, atol=1e-7, rtol=1e-7)


def prepared(name, **settings):
    given = sample(name, width=5)
    return given, randomized(model_for(name, given, **settings), 0.3)


@every
def test_training_steps_reach_every_parameter_and_lower_the_loss(name):
    given = sample(name, width=5)
    floats = {key: value.float() for key in ("x", "feat", "pos") if (value := getattr(given, key)) is not None}
    given, labels = replace(given, **floats), torch.randint(3, (len(given),))
    model = model_for(name, given, dropout=0.1).float()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    before = torch.nn.functional.cross_entropy(given.run(model), labels)
    for _ in range(12):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(given.run(model.train()), labels).backward()
        optimizer.step()
    assert [key for key, value in model.named_parameters() if value.requires_grad and value.grad is None] == []
    assert torch.nn.functional.cross_entropy(given.run(model.eval()), labels) < before


@every
def test_relabelling_the_nodes_relabels_the_result(name):
    (given, model), order = prepared(name), torch.randperm(14)
    relabelled, expected = given.relabelled(order).run(model), given.run(model)[order]
    if model.equivariant:
        assert_close(relabelled, expected)
    else:  # No filling may disclaim the property only to escape this test.
        assert (relabelled - expected).abs().max() > 1e-5


@needs_dgl
@every
def test_backends_agree(name):
    given, model = prepared(name)
    results = []
    for backend in ("native", "dgl"):
        with ops.use_backend(backend):
            out = given.run(model)
            results.append(
                (out, torch.autograd.grad(out.square().sum(), [p for p in model.parameters() if p.requires_grad]))
            )
    torch.testing.assert_close(*results)


@every
def test_a_graph_does_not_depend_on_its_batch_mates(name):
    given, model = prepared(name)
    if model.domain.layout == "scalars":
        given, model = prepared(name, norm="graph", virtual_node=True)
    mates = sample(name, 3, 4, width=5), sample(name, 30, 60, width=5)
    together = batched(mates[0], given, mates[1]).run(model)
    assert_close(together[3:17], given.run(model))
    torch.testing.assert_close(together[:3], mates[0].run(model))


def blocks_around(graph, seeds, count):
    """Every in-edge of every hop, and the outermost sources. Nodes are placed by plain lists."""
    relations, blocks = dict(graph.relations), []
    if len(relations) == 1:
        relations["node", "rev_edge", "node"] = graph.edges.transposed
    for _ in range(count):
        sources, hop = {kind: list(nodes) for kind, nodes in seeds.items()}, {}
        for key, edges in relations.items():
            hop[key] = [e for node in seeds[key[2]] for e in range(edges.offsets[node], edges.offsets[node + 1])]
            sources[key[0]] += [j for j in dict.fromkeys(edges.sources[hop[key]].tolist()) if j not in sources[key[0]]]
        for key, edges in relations.items():
            ends = (sources[key[0]], edges.sources), (seeds[key[2]], edges.targets)
            src, dst = (torch.tensor([nodes.index(node) for node in end[hop[key]]]) for nodes, end in ends)
            data = {name: values[hop[key]] for name, values in edges.data.items()}
            block, known = Adjacency.of(src, dst, len(sources[key[0]]), len(seeds[key[2]]), **data), sources[key[2]]
            hop[key] = replace(
                block,
                in_degree=edges.in_degree[known],
                looped=edges.looped[known],
                inverse_probability=torch.ones(block.num_dst),
            )
        counts = ({kind: len(nodes) for kind, nodes in side.items()} for side in (sources, seeds))
        blocks.insert(0, Graph(*counts, hop, pos=None if graph.pos is None else graph.pos[sources["node"]]))
        seeds = sources
    return blocks, seeds


@every
def test_blocks_with_all_neighbours_equal_the_whole_graph(name):
    given = sample(name, 40, 70, width=5)
    model, graph, x = randomized(model_for(name, given), 0.3), given.graph(), given.by_type(given.x)
    x = x if isinstance(x, dict) else {"node": x}
    # A sum over the whole graph runs over the seeds.
    seeds = {
        kind: torch.randperm(len(rows))[: None if model.global_support else 3].tolist() for kind, rows in x.items()
    }
    blocks, inputs = blocks_around(graph, seeds, model.num_blocks)
    features = {kind: rows[inputs[kind]] for kind, rows in x.items()}
    if not model.on_blocks:
        with pytest.raises(LayerError, match="takes no sampled blocks"):
            model(blocks, features)
        return
    whole, sampled = model(graph, x), model(blocks, features)
    assert_close(torch.cat(list(sampled.values())), torch.cat([whole[kind][nodes] for kind, nodes in seeds.items()]))


@every
@pytest.mark.parametrize("nodes", [0, 1, 3])
def test_without_edges_all_is_finite(name, nodes):
    given, model = prepared(name)
    given = given.without_edges()
    given = replace(given, expander=None if given.expander is None else given.expander[:, :0]).relabelled(
        torch.arange(nodes)
    )
    out = given.run(model.train())
    out.sum().backward()
    assert out.shape == (nodes, 3) and out.isfinite().all()
    # A backward pass holds collectives, so it must reach every weight, even from a rank that has no seeds.
    assert all(
        parameter.grad.isfinite().all()
        for parameter in model.parameters()
        if parameter.requires_grad and model.on_blocks
    )


@each_architecture(lambda name: ZOO[name].family == "heterogeneous")
def test_an_absent_relation_is_an_empty_one(name):
    given, model = prepared(name)
    kept = given.relation != 2
    graph = replace(given, src=given.src[kept], dst=given.dst[kept], relation=given.relation[kept]).graph()
    absent = replace(graph, relations={key: edges for key, edges in graph.relations.items() if key[1] != "y"})
    torch.testing.assert_close(model(absent, given.by_type(given.x)), model(graph, given.by_type(given.x)))


@every
def test_saving_and_loading_changes_nothing(name):
    given, model = prepared(name)
    fresh = model_for(name, given)
    fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert torch.equal(given.run(fresh), given.run(model))


@every_geometric
def test_geometric_models_have_the_symmetry_that_they_declare(name):
    given, model = prepared(name, layers=3)  # Products of tensors take three layers to tell mirror images apart.
    turn, expected = torch.tensor(Rotation.random(random_state=0).as_matrix()), given.run(model)
    assert_close(replace(given, pos=given.pos + torch.randn(3)).run(model), expected)
    assert (replace(given, pos=given.pos * 1.3).run(model) - expected).abs().max() > 1e-3
    turned, mirrored = (replace(given, pos=given.pos @ motion.T).run(model) for motion in (turn, -turn))
    symmetry = traits(name)["symmetry"]
    assert torch.allclose(turned, expected, atol=1e-7) == (symmetry != "translation")
    assert torch.allclose(mirrored, expected, atol=1e-7) == (symmetry == "euclidean")


CARRIED_LAYOUTS = {"coordinates", "vectors", "tensors", "parity_tensors", "edge_tensors"}


def carries_tensors(name):
    domain = ZOO[name].layer.domain
    return domain.get("carry", domain["name"]) in CARRIED_LAYOUTS


@each_architecture(carries_tensors)
def test_carried_states_turn_with_the_positions(name):
    from e3nn import o3

    given, model = prepared(name, layers=3)  # Some kinds of tensor take that many layers to appear.
    sign = -1 if traits(name)["symmetry"] == "euclidean" else 1
    motion = sign * torch.tensor(Rotation.random(random_state=0).as_matrix())

    def action(degrees):
        """The motion's action on the harmonics, fitted from points."""
        points = torch.randn(40, 3).double()
        return torch.linalg.lstsq(*(o3.spherical_harmonics(degrees, p, True) for p in (points, points @ motion.T)))[0].T

    def carried(pos):
        state = model.compute_states([replace(given, pos=pos).graph()], {"node": given.x})[-1].h["node"]
        parts = model.domain.state_parts(WIDTH).split(state)
        return {key: part if part.ndim == 3 else part[..., None] for key, part in parts.items()}

    before, after = carried(given.pos), carried(given.pos @ motion.T)
    for key in before.keys() - {"scalars", "envelope"}:
        degrees = {1: [0], 3: [1], 5: [2], 9: [0, 1, 2]}[before[key].shape[1]]
        assert_close(after[key], (sign if key.startswith("pseudo") else 1) * action(degrees) @ before[key])


@every_geometric
def test_forces_are_finite_where_nodes_coincide(name):
    given, model = prepared(name)
    given.pos[1] = given.pos[0]
    (forces,) = torch.autograd.grad(replace(given, pos=given.pos.requires_grad_()).run(model).sum(), given.pos)
    assert forces.isfinite().all() and forces.abs().max() > 0
