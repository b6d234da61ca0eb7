"""What is known of these layers: their spectra, and which graphs they can tell apart."""

from itertools import combinations

import networkx as nx
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from unified import ZOO, Graph, LayerSpec, Model, ModelConfig, UnifiedLayer, ops


def of_networkx(graph):
    return Graph.from_edges(*torch.tensor(list(graph.to_directed().edges)).T, len(graph))


def operator(graph, propagation, channels="one", **parameters):
    """P as a matrix, summed over its channels."""
    count = graph.edges.num_dst
    layer = UnifiedLayer(
        LayerSpec.of(channels=channels, propagation=propagation, message="identity", update="sum"), count, count
    )
    for name, value in parameters.items():
        getattr(layer.propagation[0], name).data = value
    return layer(graph, torch.eye(count).double()).detach()


def polynomial(graph, theta):
    propagation = {"name": "polynomial", "operator": "laplacian", "coefficients": "learned"}
    return operator(graph, propagation, {"name": "hops", "degree": len(theta) - 1}, theta=theta)


@pytest.mark.parametrize("degree", [1, 3, 5])
def test_a_polynomial_of_degree_k_reads_k_hops_and_acts_on_the_spectrum(degree):
    path, theta = nx.path_graph(12), torch.rand(degree + 1).double() + 0.5
    values, vectors = np.linalg.eigh(nx.normalized_laplacian_matrix(path).toarray())
    found = polynomial(of_networkx(path), theta).numpy()
    np.testing.assert_allclose(found, vectors * np.polyval(theta.numpy()[::-1], 1 - values) @ vectors.T, atol=1e-12)
    assert ((found != 0) == (nx.floyd_warshall_numpy(path) <= degree)).all()


def test_with_q_distinct_eigenvalues_degree_q_minus_one_gives_any_response():
    petersen = nx.petersen_graph()
    values, vectors = np.linalg.eigh(nx.normalized_laplacian_matrix(petersen).toarray())
    distinct, which = np.unique(values.round(9), return_inverse=True)
    wanted = np.array([2.0, -7.0, 0.5])
    theta = torch.tensor(np.linalg.solve(np.vander(1 - distinct, increasing=True), wanted))
    np.testing.assert_allclose(polynomial(of_networkx(petersen), theta), vectors * wanted[which] @ vectors.T, atol=1e-6)


def test_the_spectra_of_the_two_laplacians():
    graph = of_networkx(nx.disjoint_union_all([nx.cycle_graph(6), nx.complete_graph(4), nx.star_graph(3)]))
    plain, renormalized = (
        torch.linalg.eigvalsh(torch.eye(14) - operator(graph, {"name": "symmetric", "self_loops": loops}))
        for loops in (False, True)
    )
    for values in (plain, renormalized):
        assert values.min() > -1e-12 and (values < 1e-9).sum() == 3
    assert plain.max() == pytest.approx(2) and renormalized.max() < 1.5  # Two components are bipartite.


def test_gcn_is_first_order_chebyshev_with_tied_weights_renormalised():
    plain, x = nx.karate_club_graph(), torch.randn(34, 5).double()
    gcn = UnifiedLayer("gcn", 5, 4).double()
    chebyshev = UnifiedLayer(
        LayerSpec.of(**ZOO["chebnet"].layer.model_dump() | {"channels": {"name": "hops", "degree": 1}}), 5, 4
    ).double()
    weight, a = gcn.message[0].map.weight.data, torch.tensor(nx.to_numpy_array(plain, weight=None))
    chebyshev.message[0].map.weight.data = torch.cat([weight, -weight])

    def normalized(a):
        return a / torch.outer(a.sum(1), a.sum(1)).sqrt()

    torch.testing.assert_close(
        chebyshev(of_networkx(plain), x), ((torch.eye(34) + normalized(a)) @ x @ weight.T).relu()
    )
    torch.testing.assert_close(gcn(of_networkx(plain), x), (normalized(torch.eye(34) + a) @ x @ weight.T).relu())


@pytest.mark.parametrize("name", [name for name in ZOO if ZOO[name].layer.propagation[0]["name"] == "polynomial"])
def test_a_filter_of_degree_k_costs_k_sparse_products(name, monkeypatch):
    layer, calls, aggregate = UnifiedLayer(name, 8, 8), [], ops.aggregate
    monkeypatch.setattr(
        ops, "aggregate", lambda edges, x, *factors: calls.append(x.shape[1:].numel()) or aggregate(edges, x, *factors)
    )
    layer(of_networkx(nx.karate_club_graph()), torch.randn(34, 8))
    # Each product is of the states, or of one message that is wider than they are.
    assert calls == [max(8, group.message.width) for group in layer.groups() for _ in range(group.propagation.hops)]


def embedded(folder, name, **settings):
    """Each graph's embedding under random weights, and that of a relabelled copy."""
    nodes, edges = (pq.read_table(folder / f"{table}.parquet").to_pydict() for table in ("nodes", "edges"))
    x, owner = torch.tensor(nodes["feat"]).double(), torch.tensor(nodes["graph_id"])
    index = torch.tensor([edges["src"] + edges["dst"], edges["dst"] + edges["src"]])
    torch.manual_seed(0)
    model = Model(ModelConfig(name=name, hidden=16, pooling="sum", **settings), x.shape[1], 1).double().eval()
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):  # Without biases these networks are homogeneous, and with large ones they forget.
            torch.nn.init.normal_(parameter, std=0.1)
    results = []
    for order in (torch.arange(len(x)), (owner + torch.rand(len(x), dtype=torch.double)).argsort()):
        ends, rows, found = order.argsort()[index], x[order], []
        for first in range(0, int(owner.max()) + 1, 20):
            start, stop = torch.searchsorted(owner, torch.tensor([first, first + 20])).tolist()
            own = ends[:, (ends[0] >= start) & (ends[0] < stop)] - start
            with torch.no_grad():
                found.append(
                    model.embed(Graph.from_edges(*own, stop - start, batch=owner[start:stop] - first), rows[start:stop])
                )
        results.append(torch.cat(found))
    return results


def separated(pairs, embeddings, relabelled):
    """The share of pairs that lie 100 times further apart than either does from its copy, or than rounding."""
    one, other = torch.tensor(pairs).T
    noise = torch.maximum((embeddings - relabelled).norm(dim=1), embeddings.norm(dim=1) * torch.finfo(torch.double).eps)
    return (
        ((embeddings[one] - embeddings[other]).norm(dim=1) > 100 * noise[one].maximum(noise[other]))
        .double()
        .mean()
        .item()
    )


@pytest.mark.parametrize(("name", "least", "most"), [("gin", 0, 0), ("ppgn", 0.95, 1)])
def test_pairs_that_the_first_weisfeiler_leman_test_cannot_tell_apart(real_data, name, least, most):
    graphs = pq.read_table(real_data / "exp/graphs.parquet").sort_by("pair_id")["graph_id"].to_numpy().reshape(600, 2)
    share = separated(graphs, *embedded(real_data / "exp", name, layers=4))
    print(f"{name} separates {share:.1%} of exp")
    assert least <= share <= most


@pytest.mark.parametrize(("name", "least", "most"), [("gin", 0, 0), ("ppgn", 0, 0), ("cin", 0.95, 1)])
def test_strongly_regular_graphs(real_data, name, least, most):
    share = separated(list(combinations(range(15), 2)), *embedded(real_data / "sr25", name, layers=3))
    print(f"{name} separates {share:.1%} of sr25")
    assert least <= share <= most
