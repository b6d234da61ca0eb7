"""On a bundle, layers give what their equation gives on each relation, at a cost that does not follow the relations."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import unified
from tests.architectures import each_architecture, takes_blocks
from tests.unified.bundles import as_bundle, draw_block, list_relations
from tests.unified.samples import randomized
from unified import ZOO, LayerError, Model, ModelConfig, Schema, UnifiedLayer, unplanned
from unified.execution.chunked import reduce_over_edge_chunks
from unified.graph.runs import Runs
from unified.ops import strips
from unified.ops.grouped import grouped_product
from unified.ops.rows import Rows, row_addresses
from unified.slots.registry import FILLINGS

TYPES = ("a", "b", "c", "empty")
SCHEMA = Schema(TYPES, list_relations(TYPES, 9))
IN_WIDTHS = {"a": 5, "b": 5, "c": 3, "empty": 5}
COUNTS = [(9, 8, 10, 0), (6, 5, 7, 0), (5, 0, 4, 0), (4, 0, 3, 0), (3, 0, 2, 0), *[(2, 0, 2, 0)] * 4]
"""The rows of each type, from the outermost sources inwards."""
UNBUNDLED = {"simple_hgn"}
"""Its state has a part for every node in every relation."""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["whole", "in strips"])
def strip_size(request, monkeypatch):
    if request.param == "in strips":
        monkeypatch.setattr(strips, "MIN_STRIP_VALUES", 1)


def configure(name, schema=SCHEMA, **settings):
    return ModelConfig(**{"name": name, "hidden": 8, "heads": 2} | settings).for_schema(schema)


def gets_bundles(name):
    """A sampler keeps the relations apart for a model that reads its sources' degrees."""
    if not (takes_blocks(name) and (ZOO[name].family == "heterogeneous" or ZOO[name].typed_slots)):
        return False
    schema = replace(SCHEMA, edge_width=1)
    return not Model(configure(name, schema), IN_WIDTHS, 3, schema).needs & {"out_degrees", "source_degrees"}


def draw_blocks(schema, count, edges=6, **options):
    counts = [dict(zip(TYPES, row, strict=True)) for row in COUNTS]
    return [draw_block(schema, counts[hop], counts[hop + 1], edges, **options) for hop in range(count)]


def compute_with_gradients(module, blocks, x):
    result = torch.cat(list(module(blocks, x).values()))
    direction = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(result)
    leaves = [*x.values(), *(weight for weight in module.parameters() if weight.requires_grad)]
    gradients = torch.autograd.grad((result * direction).sum(), leaves, materialize_grads=True)
    return result.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def assert_bundles_change_nothing(model, schema=SCHEMA, dtype=torch.float64, **options):
    """Returns the bundles."""
    model = randomized(model, 0.3).to(dtype)
    blocks = draw_blocks(schema, model.num_blocks, dtype=dtype, **options)
    x = {ntype: torch.randn(count, IN_WIDTHS[ntype], dtype=dtype) for ntype, count in blocks[0].num_src.items()}
    x = {ntype: rows.requires_grad_() for ntype, rows in x.items()}
    with unplanned():
        expected = compute_with_gradients(model, blocks, x)
    bundles = [as_bundle(block, schema) for block in blocks]
    for ours, plain in zip(compute_with_gradients(model, bundles, x), expected, strict=True):
        assert plain.abs().max() > 1e-3
        tolerance = 1e-4 if dtype == torch.float32 else 1e-6  # Degrees may be float32.
        torch.testing.assert_close(ours, plain, rtol=0, atol=tolerance * float(plain.abs().max()))
    return bundles


@each_architecture(gets_bundles)
@pytest.mark.parametrize(("edge_width", "dtype"), [(0, torch.float32), (1, torch.float64), (3, torch.float64)])
def test_an_architecture_gives_the_same_on_a_bundle(name, edge_width, dtype, strip_size):
    schema = replace(SCHEMA, edge_width=edge_width)
    try:
        model = Model(configure(name, schema), IN_WIDTHS, 3, schema)
    except LayerError as error:
        assert "needs edge features" in str(error) and not edge_width
        return
    assert_bundles_change_nothing(model, schema, dtype, weighted=True)
    follows_paths = any(group.channels.paths for layer in model.layers for group in layer.groups())
    assert model.layers[0].runs_on_bundles or follows_paths or name in UNBUNDLED


HEADS = {"channels": {"name": "relations", "heads": True}, "mix": "concat"}
VARIANTS = {
    "few bases": ("rgcn", {"message": {"name": "relation_linear", "bases": 1}}),
    "many bases": ("rgcn", {"message": {"name": "relation_linear", "bases": 9}}),
    "blocks": ("rgcn", {"message": {"name": "relation_linear", "blocks": 4}}),
    "few bases of blocks": ("rgcn", {"message": {"name": "relation_linear", "bases": 1, "blocks": 2}}),
    "many bases of blocks": ("rgcn", {"message": {"name": "relation_linear", "bases": 9, "blocks": 2}}),
    "diagonal": ("rgcn", {"message": "diagonal"}),
    "heads and a share": ("rgcn", HEADS | {"propagation": {"name": "adjacency", "share": 0.5}}),
    "attention with bases": ("rgat", {"message": {"name": "relation_linear", "bases": 2}}),
    "attention with one map": ("rgat", {"message": {"name": "linear", "tied": True, "one_for_all_relations": True}}),
    "attention by relation": ("rgat", {"propagation": {"name": "typed_attention", "relation_width": 3}}),
    "weights for each head": ("regcn", HEADS),
    "subtraction": ("compgcn", {"message": {"name": "composition", "operation": "subtract"}}),
    "correlation": ("compgcn", {"message": {"name": "composition", "operation": "correlate"}}),
    "norms by type": ("hetero_sage", {"update": {"name": "activation", "norm": "layer", "function": "tanh"}}),
    "another update by type": ("hetero_sage", {"update": "mlp", "ego": "self_loop"}),
    "another mix": ("hetero_sage", {"mix": "mean"}),
    "a group without edges": (
        "rgcn",
        {"channels": ["one", "relations"], "propagation": ["identity", "mean"], "message": "linear"},
    ),
    "visited maximum": ("rgcn", {"propagation": "max"}),
    "visited attention": ("hetero_sage", HEADS | {"propagation": "dot_attention"}),
    "visited message": ("rgcn", {"message": "dense"}),
    "visited learned shares": ("rgcn", {"propagation": {"name": "mean", "learn_share": True}}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_fillings_give_the_same_and_never_unbundle(variant, strip_size):
    name, slots = VARIANTS[variant]
    model = Model(configure(name, layer=slots), IN_WIDTHS, 3, SCHEMA)
    for edges, undrawn in ((3, 0.5), (40, 0)):
        bundles = assert_bundles_change_nothing(model, weighted=edges == 3, edges=edges, undrawn=undrawn)
        assert all(len(bundle.relations._unbundled) <= 1 for bundle in bundles)


def test_a_filling_that_looks_beyond_its_edges_is_given_whole_relations(monkeypatch):
    """It subclasses one that takes bundles, and must not be taken for that."""
    monkeypatch.setitem(FILLINGS, "propagation", {**FILLINGS["propagation"]})

    @unified.filling("propagation", "by_all_degrees")
    class ByAllDegrees(FILLINGS["propagation"]["mean"]):
        """Divides by the degree over all relations."""

        def weigh(self, incoming, values):
            return unified.Weights(dst=1 / (1 + incoming.destinations.degrees))

    assert_bundles_change_nothing(
        Model(configure("rgcn", layer={"propagation": "by_all_degrees"}), IN_WIDTHS, 3, SCHEMA)
    )


def test_a_model_whose_relations_are_in_another_order_gives_the_same():
    reordered = replace(SCHEMA, relations=SCHEMA.relations[::-1])
    assert_bundles_change_nothing(Model(configure("rgcn"), IN_WIDTHS, 3, reordered))


@pytest.mark.parametrize("name", ["rgcn", "hgt", "compgcn", "hetero_sage", "rgat", "tgat", "iehgcn"])
def test_a_bundle_without_rows_still_reaches_every_input(name):
    """A backward pass holds collectives, so a rank without seeds must take the same way."""
    model = Model(configure(name), IN_WIDTHS, 3, SCHEMA).double()
    none = dict.fromkeys(TYPES, 0)
    x = {ntype: torch.zeros(0, width).double().requires_grad_() for ntype, width in IN_WIDTHS.items()}
    model([as_bundle(draw_block(SCHEMA, none, none, 0), SCHEMA)] * 2, x)["b"].sum().backward()
    assert all(rows.grad is not None for rows in x.values())


def keep_sources(block, residue, modulus):
    """Returns one piece of a hub's edges."""
    relations = {}
    for key, edges in block.relations.items():
        sources = edges.sources[edges.sources % modulus == residue]
        relations[key] = replace(edges, offsets=torch.tensor([0, len(sources)]), sources=sources)
    return replace(block, relations=relations)


@pytest.mark.parametrize("name", ["rgcn", "hgt", "regcn", "hetsann", "gnn_mlp", "tgat", "iehgcn", "simple_hgn"])
@torch.no_grad()
def test_a_hub_in_pieces_equals_the_hub(name):
    layer = randomized(UnifiedLayer(configure(name).spec, 8, 8, heads=2, schema=SCHEMA), 0.3)
    block = draw_block(SCHEMA, dict.fromkeys(TYPES, 9), {"c": 1}, 3)
    x = {ntype: torch.randn(9, 8).double() for ntype in TYPES}
    calls = []

    def compute(piece):
        calls.append(piece)
        return layer(as_bundle(keep_sources(block, piece, 3), SCHEMA), x)

    torch.testing.assert_close(reduce_over_edge_chunks(3, compute), layer(block, x))
    assert len(calls) <= 2 * 3 + 1 or not layer.runs_on_bundles  # All the relations share two rounds.


@pytest.mark.parametrize("name", ["rgcn", "hgt", "compgcn", "hetero_sage", "rgat", "iehgcn"])
def test_bfloat16_stays_near_float32(name, strip_size):
    model = Model(configure(name), IN_WIDTHS, 3, SCHEMA).eval()
    blocks = [as_bundle(block, SCHEMA) for block in draw_blocks(SCHEMA, 2, dtype=torch.float32)]
    x = {ntype: torch.randn(count, IN_WIDTHS[ntype]).requires_grad_() for ntype, count in blocks[0].num_src.items()}
    expected = compute_with_gradients(model, blocks, x)
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    for ours, plain in zip(compute_with_gradients(model, blocks, x), expected, strict=True):
        assert (ours - plain).norm() < 0.15 * plain.norm()


@pytest.mark.parametrize("name", ["rgcn", "hetero_sage", "wgcn", "compgcn"])
def test_stored_rows_are_summed_where_they_lie(name, strip_size):
    layer = UnifiedLayer(configure(name).spec, 8, 8, schema=SCHEMA).eval()
    (block,) = draw_blocks(SCHEMA, 1, dtype=torch.float32)
    x = {ntype: torch.randn(count, 8) for ntype, count in block.num_src.items()}
    stored = {ntype: Rows(row_addresses(rows.numpy()), 8, np.dtype("float32"), []) for ntype, rows in x.items()}
    results = [torch.cat(list(layer(*given).values())) for given in ((as_bundle(block, SCHEMA), stored), (block, x))]
    gradients = [
        torch.autograd.grad(result.square().sum(), list(layer.parameters()), materialize_grads=True)
        for result in results
    ]
    torch.testing.assert_close((results[0], gradients[0]), (results[1], gradients[1]), rtol=1e-4, atol=1e-4)


def test_a_bundle_answers_for_the_graph_as_its_relations_do():
    (block,) = draw_blocks(SCHEMA, 1)
    bundled = as_bundle(block, SCHEMA)
    assert bundled.schema == block.schema and not bundled.is_whole
    empty = bundled.without_edges(block.num_dst)
    assert empty.is_whole and list(empty.relations) == list(block.relations)
    assert all(edges.offsets.tolist() == [0] * (block.num_dst[key[2]] + 1) for key, edges in empty.relations.items())


@pytest.mark.parametrize("sizes", [(1, 70, 130), (3, 16, 5), (2, 300, 64)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_grouped_product_equals_a_product_for_each_row(sizes, transposed):
    lengths = [0, 1, 200, 0, 7, 96, 0]
    x = torch.randn(sum(lengths), *sizes[:2], requires_grad=True)
    weights = torch.randn(len(lengths), *sizes)
    weights = (weights.mT.contiguous().mT if transposed else weights).requires_grad_()
    direction = torch.randn(len(x), sizes[0], sizes[2])
    runs = Runs.of_lengths(lengths, x.device)

    def differentiate(result):
        return result, *torch.autograd.grad((result * direction).sum(), (x, weights))

    by_run = zip(x.split(lengths), weights, strict=True)
    expected = differentiate(torch.cat([torch.einsum("nkc,kcd->nkd", rows, own) for rows, own in by_run]))
    torch.testing.assert_close(differentiate(grouped_product(x, weights, runs)), expected, rtol=1e-4, atol=1e-3)
    with unplanned():
        torch.testing.assert_close(differentiate(grouped_product(x, weights, runs)), expected, rtol=1e-4, atol=1e-3)
    with pytest.raises(LayerError, match="do not fit"):
        grouped_product(x[1:], weights, runs)


class Ledger(TorchDispatchMode):
    """Counts torch's calls that make a tensor of their own, and finds the largest."""

    calls = largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.calls += 1
            self.largest = max(self.largest, result.numel())
        return result


def count_step(name, relations, types, nodes, edges, width):
    ntypes = tuple(f"t{number}" for number in range(types))
    schema = Schema(ntypes, list_relations(ntypes, relations))
    counts = dict.fromkeys(ntypes, nodes // types)
    block = as_bundle(draw_block(schema, counts, counts, edges // relations, undrawn=0, dtype=torch.float32), schema)
    model = Model(configure(name, schema, layers=1, hidden=width, encoder="dense"), width, None, schema)
    x = {ntype: torch.randn(count, width) for ntype, count in counts.items()}
    with Ledger() as ledger:
        torch.cat(list(model([block], x).values())).sum().backward()
    return ledger


@pytest.mark.parametrize("name", ["rgcn", "hgt", "compgcn", "rgat", "regcn"])
def test_ten_times_the_relations_make_no_more_calls(name):
    few, many = (count_step(name, relations, 1, 40, 200, 8).calls for relations in (10, 100))
    assert many <= few + 5


@pytest.mark.parametrize("name", ["rgcn", "hgt", "hetero_sage"])
def test_ten_times_the_node_types_make_no_more_calls(name):
    few, many = (count_step(name, 40, types, 120, 400, 8).calls for types in (3, 30))
    assert many <= few + 5


@pytest.mark.parametrize("name", ["rgcn", "hgt", "compgcn", "kgat"])
def test_no_tensor_has_a_row_of_features_for_each_list(name, monkeypatch):
    monkeypatch.setattr(strips, "MIN_STRIP_VALUES", 1)
    ledger = count_step(name, 10, 1, 200, 4000, 32)  # Each of 16 relations has a list for most of the 200 nodes.
    assert ledger.largest <= 4 * 200 * 32


@pytest.mark.parametrize("name", ["rgcn", "compgcn", "spectral_cf"])
def test_fillings_without_weights_are_not_copied_for_each_relation(name):
    schemas = (Schema(("a",), list_relations(("a",), count)) for count in (2, 200))
    few, many = (len(list(Model(configure(name, schema), 4, 2, schema).modules())) for schema in schemas)
    assert many == few
