"""What a filling that `takes_bundles` is called with: all the relations, or all the node types, at once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unified import ops
from unified.graph import Schema
from unified.graph.adjacency import Adjacency
from unified.graph.bundle import Bundle
from unified.graph.indexing import gather_rows
from unified.graph.runs import Runs
from unified.ops.affine import linear
from unified.ops.grouped import grouped_product, spread
from unified.ops.lists import Lists, permute, place_rows
from unified.ops.portable import scaled
from unified.ops.rows import Rows, concatenate_rows, dense, take_rows
from unified.ops.strips import Input, compute_in_strips
from unified.slots.filling import States, read_edge_features


@dataclass
class CopiesByRun:
    """Modules of one form, each of which serves a run of rows. Their weights are named by dotted paths."""

    copies: Sequence[nn.Module]
    runs: Runs

    @classmethod
    def of(cls, copies: Sequence[nn.Module], runs: Runs) -> "CopiesByRun":
        """Leaves out the copies that have no rows, which then cost nothing."""
        return cls([copies[run] for run in runs.filled.tolist()], runs.without_empty())

    def parts(self, path: str) -> "CopiesByRun":
        """Returns a submodule of each copy."""
        return CopiesByRun(list(map(attrgetter(path), self.copies)), self.runs)

    def stack(self, path: str) -> Tensor:
        """Returns the copies' weights, [runs, ...]."""
        return torch.stack(list(map(attrgetter(path), self.copies)))

    def spread(self, path: str) -> Tensor:
        """Returns each row's own copy's weights, [rows, ...]."""
        return spread(self.stack(path), self.runs)

    def multiply(self, x: Tensor, weights: Tensor) -> Tensor:
        """Returns x W^T for the rows [rows, in_width], each with its run's W of [runs, width, in_width]."""
        if len(weights) == 1:
            return linear(x, weights.squeeze(0))
        return grouped_product(x[:, None], weights.mT[:, None], self.runs).squeeze(1)

    def linear(self, x: Tensor, path: str = "") -> Tensor:
        """Maps each row of [rows, in_width] by the `weight` and any `bias` of its copy, or of that part of it."""
        maps = self.parts(path) if path else self
        product = self.multiply(x, maps.stack("weight"))
        return product if maps.copies[0].bias is None else product + maps.spread("bias")


@dataclass(eq=False)
class BundledNodes:
    """The sources and the destinations of a bundle, with one node type's rows after another's."""

    bundle: Bundle
    schema: Schema
    states: States

    @property
    def device(self) -> torch.device:
        return self.bundle.targets.device

    @cached_property
    def source(self) -> Tensor | Rows:
        """The sources' states, which may still lie in the store. `src` has them as a tensor."""
        return concatenate_rows([self.states[ntype] for ntype in self.bundle.num_src])

    @cached_property
    def src(self) -> Tensor:
        return dense(self.source)

    @cached_property
    def dst(self) -> Tensor:
        num_dst = self.bundle.num_dst
        if len(num_dst) == 1:
            ((ntype, count),) = num_dst.items()
            return self.states[ntype][:count]
        runs = self.destination_runs
        shifts = np.array([self.bundle.first_sources[ntype] for ntype in num_dst]) - runs.offsets[:-1]
        return take_rows(self.source, runs.upload(np.arange(runs.num_rows) + shifts.repeat(runs.lengths)))

    @cached_property
    def destination_runs(self) -> Runs:
        return Runs.of_lengths(list(self.bundle.num_dst.values()), self.device)

    def by_source_type(self, modules: Iterable[nn.Module]) -> CopiesByRun:
        """Given a module for each node type of the schema, returns those that serve the sources."""
        runs = Runs.of_lengths(list(self.bundle.num_src.values()), self.device)
        return self._by_type(list(modules), self.bundle.num_src, runs)

    def by_destination_type(self, modules: Iterable[nn.Module]) -> CopiesByRun:
        """Given a module for each node type of the schema, returns those that serve the destinations."""
        return self._by_type(list(modules), self.bundle.num_dst, self.destination_runs)

    def _by_type(self, modules: list[nn.Module], ntypes: Iterable[str], runs: Runs) -> CopiesByRun:
        return CopiesByRun.of([modules[self.schema.type_positions[ntype]] for ntype in ntypes], runs)


@dataclass
class BundleWeights:
    """P on a bundle: a factor for each edge, times one for each list. None stands for 1."""

    edge: Tensor | None = None
    """[edges], or [edges, channels]."""
    scale: Tensor | None = None
    """[lists], in the order of `BundledEdges.lists`."""

    @property
    def has_channels(self) -> bool:
        return self.edge is not None and self.edge.ndim == 2


@dataclass(eq=False)
class BundledEdges:
    """The edges of all the relations into all the destinations. It is to a bundle what `IncomingEdges` is to one."""

    nodes: BundledNodes
    message: Any
    """The first copy, if each relation has its own."""
    message_copies: Sequence[nn.Module] = ()
    """One for each relation of the schema, or none if `message` serves them all."""

    @property
    def edges(self) -> Adjacency:
        """The bundle's edges, with the degrees of all its lists."""
        return self.nodes.bundle.edges

    @cached_property
    def lists(self) -> Lists:
        """Its runs are all the relations of the schema. Those of `lists.present` are the `relations`."""
        return self.edges.cached("lists", lambda: Lists.of(self.nodes.bundle))

    @property
    def relations(self) -> np.ndarray:
        """The positions in the schema of the relations that are present."""
        return self.lists.runs.filled

    def of_relations(self, weights: Tensor) -> Tensor:
        """Returns the present relations' part of weights that have one for each relation."""
        if len(self.relations) == len(weights):
            return weights
        return gather_rows(weights, self.lists.runs.upload(self.relations))

    def copies_by(self, runs: Runs) -> CopiesByRun:
        """Returns the present relations' messages, for the `runs` or the `edge_runs` of `lists.present`."""
        if not self.message_copies:
            return CopiesByRun([self.message], Runs.of_lengths([runs.num_rows], runs.device))
        return CopiesByRun([self.message_copies[relation] for relation in self.relations.tolist()], runs)

    @cached_property
    def matrices(self) -> Tensor:
        """What the message's `stack_matrices` gives."""
        return self.message.stack_matrices(self)

    def weigh_lists(self, edge: Tensor | None, scale: Tensor | None) -> BundleWeights:
        """Returns P, given a `scale` for every list of `edges`."""
        kept = self.lists.kept
        return BundleWeights(edge, scale if scale is None or kept is None else gather_rows(scale, kept))

    def edge_features(self) -> Tensor:
        """Returns E, as `IncomingEdges.edge_features` does."""
        return read_edge_features(self.edges).to(self.nodes.source.dtype)

    def at_sources(self, x: Tensor) -> Tensor:
        """Returns, for each edge, its source's row of `x`."""
        return ops.at_sources(self.lists.edges, x)

    def at_lists(self, x: Tensor) -> Tensor:
        """Returns, for each edge, its list's row of `x`."""
        return ops.at_targets(self.lists.edges, x)

    def softmax(self, scores: Tensor) -> Tensor:
        """Normalises [edges, heads] over each destination's in-edges of all relations."""
        edges, order = self.lists.edges_by_destination
        return place_rows(ops.edge_softmax(edges, permute(scores, order)), order)

    def sum_edges(self, weights: BundleWeights, values: Tensor | Rows, per_edge: bool = False) -> Tensor:
        """Returns each destination's weighted sum of `values`, which has a row for each source or each edge."""
        edges, order = self.lists.edges_by_destination
        weight = weights.edge
        if weights.scale is not None:
            scale = self.at_lists(weights.scale)
            weight = scale if weight is None else scaled(weight, scale)
        if per_edge:
            edges = edges.with_structure(edges.offsets, order, len(order))
        return ops.aggregate(edges, values, None if weight is None else permute(weight, order))

    def sum_lists(
        self,
        lists: Lists,
        weights: BundleWeights,
        values: Tensor | Rows,
        send: Callable[..., Tensor],
        *inputs: Input,
        rows_per_relation: int = 0,
    ) -> Tensor:
        """Takes each list's weighted sum of the sources' `values`, and passes those on through `send`.

        Args:
            lists: `self.lists` or its `present`, whichever the `inputs` have their relations' rows for.
            weights: P.
            values: [sources, width], or [sources, channels or 1, width].
            send: Is called with a strip's `Lists`, its sums and its `inputs`. Returns a row for each destination.
            inputs: The weights that `send` reads.
            rows_per_relation: As `compute_in_strips` takes it.
        """

        def compute(strip: Lists, x: Tensor | Rows, edge: Tensor | None, scale: Tensor | None, *rest: Any) -> Tensor:
            return send(strip, ops.aggregate(strip.edges, x, edge, scale), *rest)

        all_inputs = [Input(values), Input(weights.edge, "edge"), Input(weights.scale, "list"), *inputs]
        return compute_in_strips(compute, lists, all_inputs, rows_per_relation=rows_per_relation)

    def sum_products(self, lists: Lists, weights: BundleWeights, values: Tensor | Rows, matrices: Tensor) -> Tensor:
        """Sums each list, multiplies it by its relation's `matrices`, and adds up each destination's lists.

        `matrices` is [relations, heads, in_width, width], and the result is [destinations, heads, width].
        """

        def send(strip: Lists, sums: Tensor, own: Tensor) -> Tensor:
            return strip.sum_into_destinations(grouped_product(sums.view(len(sums), *own.shape[1:3]), own, strip.runs))

        return self.sum_lists(lists, weights, values, send, Input(matrices, "relation"))

    def score_lists(self, keys: Tensor, dst: Tensor, ask: Callable[..., Tensor], *by_relation: Tensor) -> Tensor:
        """Returns the dot product of each edge's source's `keys` and its list's queries, [edges, heads].

        `ask` makes the queries, [lists, heads, width]. It is called with a strip's runs, its lists' rows of `dst`, and
        its rows of each of the weights `by_relation`, which have one for each relation of the schema.
        """

        def compute(strip: Lists, src: Tensor, x: Tensor, *rest: Tensor) -> Tensor:
            return ops.edge_dot(strip.edges, src, ask(strip.runs, strip.at_destinations(x), *rest))

        inputs = [Input(keys), Input(dst), *(Input(weights, "relation") for weights in by_relation)]
        return compute_in_strips(compute, self.lists, inputs, by_edge=True)
