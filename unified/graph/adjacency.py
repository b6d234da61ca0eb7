"""One relation of a graph, and the relations that can be derived from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from unified.errors import LayerError
from unified.graph.indexing import can_read_values, gather_rows, sort_by_end, sum_by_index
from unified.graph.pieces import current_piece

GATE = "gate"
"""A column of `Adjacency.data` that explanations set, under `unplanned()`: a factor on each edge's message.

`ops.aggregate` and `ops.maximum` apply it. It changes no degree and no attention weight.
"""

_Derived = TypeVar("_Derived")


def offsets_of(counts: Tensor) -> Tensor:
    """Returns where each of some consecutive runs of these lengths starts, and where the last one ends."""
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def expand_runs(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Lists the numbers in some ranges. Returns, for each number, which range it is in, and the number itself."""
    runs = torch.repeat_interleave(lengths)
    return runs, torch.arange(len(runs), device=runs.device) + (starts - offsets_of(lengths)[:-1])[runs]


@dataclass(eq=False)
class Adjacency:
    """The edges of one relation, in compressed sparse columns.

    The edges into destination i come from `sources[offsets[i]:offsets[i + 1]]`. In a sampled block they are only some
    of its edges, and the other fields tell what a layer must know of the whole graph.
    """

    offsets: Tensor
    sources: Tensor
    num_src: int
    in_degree: Tensor
    """The weighted in-degree in the whole graph, of the destinations or, if a layer needs them, of all the sources."""
    looped: Tensor
    """Whether each of those nodes has a self-loop in the whole graph."""
    inverse_probability: Tensor | None = None
    """For each destination, 1 / the probability that an edge into it was sampled. None if all the edges are here."""
    data: dict[str, Tensor] = field(default_factory=dict)
    """The edges' own columns, such as `weight` and `feat`, in the order of `sources`."""
    edge_inverse_probability: Tensor | None = None
    """Where a destination's in-edges had unequal probabilities, a further factor for each edge."""
    totals: Tensor | None = None
    """The `counts`, where they do not follow from the probabilities."""
    out_degree: Tensor | None = None
    """The sources' weighted out-degree in the whole graph, where a layer asks for it."""
    mask: Tensor | None = None
    """False for each edge that only holds a place, and that the primitives pass over: see `with_loop_slots`."""
    derived: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)
    """What has been built from it, such as its transpose."""

    @classmethod
    def of(cls, src: Tensor, dst: Tensor, num_src: int, num_dst: int, **data: Tensor | None) -> "Adjacency":
        """Builds one from all the edges of a relation, given in any order, and their columns such as `weight`."""
        given = {name: values for name, values in data.items() if values is not None}
        if src.ndim != 1 or src.shape != dst.shape or any(values.shape[:1] != src.shape for values in given.values()):
            raise LayerError("src, dst and the edges' data must have one row for each edge")
        src = src.long()
        dst = dst.long()
        for end, count in ((src, num_src), (dst, num_dst)):
            if not torch.compiler.is_exporting() and len(end) and ((end < 0) | (end >= count)).any():
                raise LayerError(f"an edge names a node outside 0 to {count - 1}")
        return cls._of_valid(src, dst, num_src, num_dst, given)

    @classmethod
    def _of_valid(cls, src: Tensor, dst: Tensor, num_src: int, num_dst: int, data: dict[str, Tensor]) -> "Adjacency":
        """As `of`, without the checks, for which the host would wait for a GPU."""
        offsets, order = sort_by_end(dst, num_dst)
        weight = data.get("weight")
        loop_ends = dst.masked_fill(src != dst, num_dst)
        return cls(
            offsets=offsets,
            sources=src.index_select(0, order),
            num_src=num_src,
            in_degree=offsets.diff().float() if weight is None else sum_by_index(weight, dst, num_dst),
            looped=dst.new_zeros(num_dst + 1, dtype=torch.bool).scatter_(0, loop_ends, True)[:-1],
            data={name: gather_rows(values, order) for name, values in data.items()},
        )

    @classmethod
    def of_loops(cls, num_src: int, num_dst: int, feature_width: int, device: torch.device) -> "Adjacency":
        """Builds a self-loop with zero features for each destination. Of a hub's pieces, only the first has it."""
        piece = current_piece()
        num_edges = num_dst if piece is None or piece.index == 0 else 0
        offsets = torch.arange(num_dst + 1, device=device).clamp(max=num_edges)
        ones = torch.ones(num_dst, device=device)
        data = {"feat": ones.new_zeros(num_edges, feature_width)} if feature_width else {}
        return cls(offsets, offsets[:num_edges], num_src, ones, ones.bool(), data=data, totals=ones)

    @property
    def num_dst(self) -> int:
        return len(self.offsets) - 1

    def cached(self, key: Any, build: Callable[[], _Derived]) -> _Derived:
        """Calls `build` once for these edges and this key. Its result must not depend on the edges' features."""
        if key not in self.derived:
            self.derived[key] = build()
        return self.derived[key]

    @cached_property
    def targets(self) -> Tensor:
        """Each edge's destination."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.sources))

    @cached_property
    def counts(self) -> Tensor:
        """How many in-edges each destination has in the whole graph, whatever their weights."""
        if self.totals is not None:
            return self.totals
        num_here = self._count_here()
        return num_here if self.inverse_probability is None else (num_here * self.inverse_probability).round()

    @property
    def sampled_in_degree(self) -> Tensor:
        """How many edges each destination has in this block, or in all the pieces of which it is one."""
        return self.counts if current_piece() else self._count_here()

    def _count_here(self) -> Tensor:
        visible_before = self.offsets if self.mask is None else offsets_of(self.mask)[self.offsets]
        return visible_before.diff().float()

    def source_degrees(self) -> Tensor:
        """Returns each source's weighted in-degree in the whole graph."""
        if len(self.in_degree) != self.num_src:
            raise LayerError(
                "this layer needs its sources' degrees in the whole graph, and the block has none; "
                "for DGL's blocks, call unified.mark_degrees(graph) before sampling"
            )
        return self.in_degree

    def out_degrees(self) -> Tensor:
        """Returns each source's weighted out-degree in the whole graph."""
        if self.out_degree is not None:
            return self.out_degree
        if self.inverse_probability is not None:
            raise LayerError("this layer needs its sources' out-degrees in the whole graph, and the block has none")
        return sum_by_index(self.weights(), self.sources, self.num_src)

    def inverse_probabilities(self) -> Tensor:
        """Returns, for each edge, 1 / the probability that it was sampled."""
        by_destination = (
            self.in_degree.new_ones(len(self.sources))
            if self.inverse_probability is None
            else self.inverse_probability[self.targets]
        )
        return (
            by_destination if self.edge_inverse_probability is None else by_destination * self.edge_inverse_probability
        )

    def weights(self) -> Tensor:
        """Returns each edge's weight, divided by the probability that it was sampled."""
        return self.data.get("weight", 1) * self.inverse_probabilities()

    @cached_property
    def with_loops(self) -> "Adjacency":
        """These edges, and a self-loop of weight 1 and zero data for each destination that has none in the whole graph.

        Added loops are not sampled, so the correction for sampling moves into the weights. It is also kept
        alone, as `data["inverse_probability"]`.
        """
        lacking = self._lacks_loop()
        offsets = self.offsets + offsets_of(lacking)
        return self._add_loops(offsets, len(self.sources) + int(lacking.sum()))

    @cached_property
    def with_loop_slots(self) -> "Adjacency":
        """The same as `with_loops` to the primitives, but the host need not wait for a GPU to count the loops.

        On a GPU, and in an export, every destination gets a loop. `mask` hides those that `with_loops` would not add.
        """
        if can_read_values(self.offsets) or current_piece():
            return self.with_loops
        lacking = self._lacks_loop()
        offsets = self.offsets + torch.arange(len(self.offsets), device=self.offsets.device)
        edges = self._add_loops(offsets, len(self.sources) + self.num_dst)
        edges.mask = lacking.new_ones(len(edges.sources)).scatter_(0, offsets[1:] - 1, lacking)
        return edges

    def _lacks_loop(self) -> Tensor:
        """Of a hub's pieces, only the first is given the loop."""
        piece = current_piece()
        lacking = ~self.looped[: self.num_dst]
        return lacking if piece is None or piece.index == 0 else torch.zeros_like(lacking)

    def _add_loops(self, offsets: Tensor, num_edges: int) -> "Adjacency":
        """Moves each destination's edges to these offsets, and makes a self-loop of any place that is left over."""
        targets = torch.repeat_interleave(offsets.diff(), output_size=num_edges)
        places = torch.arange(len(self.sources), device=targets.device) + (offsets - self.offsets)[self.targets]
        sources = targets.index_put((places,), self.sources)
        given = (
            self.data
            if self.inverse_probability is None
            else self.data | {"weight": self.weights(), "inverse_probability": self.inverse_probabilities()}
        )
        data = {
            name: values.new_full(
                (len(sources), *values.shape[1:]), name in ("weight", "inverse_probability", GATE)
            ).index_put((places,), values)
            for name, values in given.items()
        }
        looped = torch.ones_like(self.looped)
        edges = Adjacency(offsets, sources, self.num_src, self.in_degree + ~self.looped, looped, None, data)
        edges.targets = targets
        return edges

    @cached_property
    def by_edge(self) -> "Adjacency":
        """The same structure with each edge as its own source, for aggregating what is computed for each edge."""
        numbers = torch.arange(len(self.sources), device=self.sources.device)
        return replace(self, sources=numbers, num_src=len(numbers))

    @cached_property
    def transposed(self) -> "Adjacency":
        return Adjacency._of_valid(self.targets, self.sources, self.num_dst, self.num_src, self.data)

    def with_structure(self, offsets: Tensor, sources: Tensor, num_src: int) -> "Adjacency":
        """Returns other edges on the same device, with no degrees and no data. They serve only the primitives."""
        return Adjacency(offsets, sources, num_src, self.in_degree[:0], self.looped[:0])

    def with_features(self, features: Tensor) -> "Adjacency":
        """Returns the same edges with other features, given in the order of `sources`."""
        if len(features) != len(self.sources):
            raise LayerError(f"there are {len(self.sources)} edges, but {len(features)} rows of edge states")
        edges = replace(self, data=self.data | {"feat": features})
        edges.derived = self.derived  # Nothing in there depends on the features.
        return edges

    def walks_after(self, earlier: "Adjacency") -> tuple[Tensor, Tensor]:
        """Lists the walks along an `earlier` edge and then one of these. Returns the later edges and the earlier."""
        return expand_runs(earlier.offsets[self.sources], earlier.offsets.diff()[self.sources])

    def to(self, device: torch.device) -> "Adjacency":
        return self if self.offsets.device == device else self.moved(lambda tensor: tensor.to(device))

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Adjacency":
        """Returns a copy with `move` applied to every tensor."""
        tensors = {f.name: value for f in fields(self) if isinstance(value := getattr(self, f.name), Tensor)}
        moved: dict[str, Any] = {name: move(tensor) for name, tensor in tensors.items()}
        return replace(self, **moved, data={name: move(tensor) for name, tensor in self.data.items()})


def united(relations: Sequence[Adjacency]) -> tuple[Adjacency, Tensor]:
    """Merges relations into the same destinations, without their data. Also returns each edge's old position."""
    order = torch.cat([edges.targets for edges in relations]).argsort(stable=True)
    offsets = torch.stack([e.offsets for e in relations]).sum(0)
    sources = torch.cat([e.sources for e in relations])
    count = len(offsets) - 1
    degrees = offsets.diff().float()
    looped = torch.zeros(count, dtype=torch.bool, device=offsets.device)
    return Adjacency(offsets, sources[order], max(edges.num_src for edges in relations), degrees, looped), order
