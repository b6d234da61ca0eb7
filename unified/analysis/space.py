"""The well-formed assignments of the seven slots: counted, listed and sampled.

One is well formed if it builds, as a first layer and as a later one, and keeps its width, so that any number stack. It
has one group of channels, and each filling has its default options.
"""

import random
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate, product
from typing import Any, Literal

import torch

from unified.analysis.anatomy import multiply_adds
from unified.assembly import Assembly
from unified.errors import LayerError
from unified.graph import Schema
from unified.slots.filling import Shape
from unified.slots.group import pick
from unified.slots.registry import FILLINGS, SLOTS, Choice, options_of, resolve
from unified.spec import LayerSpec
from unified.zoo import ZOO

Names = tuple[str, ...]
"""Of the fillings of some slots, in order."""
_DEGREE = 10  # at which a layer's cost is reckoned


@dataclass(frozen=True)
class Constraints:
    schema: Schema = field(default_factory=Schema)
    """The data at hand."""
    hidden: int = 64
    heads: int = 4
    hops: int | None = None
    """The most that a layer reads."""
    symmetry: Literal["euclidean", "translation"] | None = None
    """It reads the positions, and respects at least these motions."""
    cost: float | None = None
    """The most multiply-adds for a row with ten in-edges."""
    large: bool = False
    """It works on sampled blocks."""
    out_edges: bool = True
    """They can be read."""


@dataclass
class _CachingAssembly(Assembly):
    """Builds each filling once for each shape, however many trials use it."""

    built: dict[Any, Any] = field(default_factory=dict)

    def build_one(self, slot: str, choice: Choice, **settled: Any) -> Any:
        if (key := (slot, *choice.values(), self.shape, *settled.items())) not in self.built:
            try:
                self.built[key] = super().build_one(slot, choice, **settled)
            except LayerError:
                self.built[key] = None
        if self.built[key] is None:
            raise LayerError(f"{choice['name']} does not build")
        return self.built[key]


class DesignSpace:
    """The well-formed layers that meet some constraints, as a sequence of `LayerSpec`.

    The slots up to the mix meet the ego and the update only through a width, and the propagation meets the mix only
    through what they require. So it takes thousands of trials to count millions of layers. Here a `head` is the names
    of the channels, propagation, message and mix, and a `tail` those of the ego and the update.
    """

    def __init__(self, constraints: Constraints) -> None:
        self.constraints = constraints
        self._built = dict[Any, Any]()
        self._ends = dict[Any, Any]()
        self._choices = {
            slot: {name: resolve(slot, name) for name, cls in FILLINGS[slot].items() if _has_defaults(slot, cls)}
            for slot in SLOTS
        }
        named = [entry.layer.domain for entry in ZOO.values() if entry.layer.domain["name"] == "points"]
        domains = {str(domain): domain for domain in [*self._choices["domain"].values(), *named]}
        with torch.device("meta"), torch.random.fork_rng([]):
            self._runs = [run for domain in domains.values() for run in self._of_domain(domain)]
        self._starts = [0, *accumulate(len(tails) for *_, tails in self._runs)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> LayerSpec:
        if not 0 <= index < len(self):
            raise IndexError(index)
        domain, head, tails = self._runs[run := bisect_right(self._starts, index) - 1]
        return LayerSpec.of(domain=domain, **dict(zip(SLOTS[1:], head + tails[index - self._starts[run]], strict=True)))

    def sample(self, count: int, seed: int = 0) -> list[LayerSpec]:
        """Draws layers uniformly, and without repeats."""
        return [self[index] for index in random.Random(seed).sample(range(len(self)), min(count, len(self)))]

    def _try_to_build(self, domain: Choice, names: Names, depth: int = 1) -> dict[str, Any] | None:
        """Returns the fillings, or None. With no ego and update given, the layer has the width of the mix."""
        limits = self.constraints
        slots: Any = {s: self._choices[s][n] for s, n in zip(SLOTS[1:], (*names, "none", "sum"), strict=False)}
        spec = LayerSpec.model_construct(domain=domain, **slots | {slot: [slots[slot]] for slot in SLOTS[1:4]})
        shape = Shape(limits.hidden, limits.hidden, limits.hidden, limits.heads, depth=depth, schema=limits.schema)
        try:
            state = _CachingAssembly(spec, shape, self._built).build_one("domain", domain).state_width(limits.hidden)
            return _CachingAssembly(spec, replace(shape, state=state, initial=state), self._built).build_fillings()
        except LayerError:
            return None

    def _of_domain(self, domain: Choice) -> Iterator[tuple[Choice, Names, list[Names]]]:
        limits = self.constraints
        bare = self._try_to_build(domain, ("one", "identity", "identity", "sum"))
        typed = len(limits.schema.node_types) > 1 or len(limits.schema.relations) > 1
        if bare is None or ("types" in bare["domain"].needs and not typed) or (limits.large and bare["domain"].lifts):
            return
        layout = bare["domain"].layout
        candidates = {s: [name for name in self._choices[s] if layout in FILLINGS[s][name].layouts] for s in SLOTS[1:]}
        for channels, message in product(candidates["channels"], candidates["message"]):

            def head(operator: str, mix: str, ends: Names = (channels, message)) -> Names:
                return ends[0], operator, ends[1], mix

            def works(operator: str, mix: str, head: Callable[..., Names] = head) -> Any:
                names = head(operator, mix)
                return (
                    _requirements_met(domain, names)
                    and self._try_to_build(domain, names, 0)
                    and self._try_to_build(domain, names)
                )

            if not (
                first := next(
                    (pair for pair in product(candidates["propagation"], candidates["mix"]) if works(*pair)), None
                )
            ):
                continue
            operators = [p for p in candidates["propagation"] if self._allows(works(p, first[1]))]
            for mix, built in ((mix, works(first[0], mix)) for mix in candidates["mix"]):
                if not built or (limits.large and not built["mix"].on_blocks):
                    continue
                tails = self._tails(domain, head(first[0], mix), built, candidates)
                for names in (head(p, mix) for p in operators if _requirements_met(domain, head(p, mix))):
                    if kept := self._affordable(domain, names, tails):
                        yield domain, names, kept

    def _allows(self, built: dict[str, Any] | None) -> bool:
        if not built:
            return False
        limits = self.constraints
        operator = pick(built["propagation"][0], 0)
        fillings = built["domain"], operator, pick(built["message"][0], 0)
        motions = {filling.symmetry for filling in fillings if "positions" in filling.needs}
        reads = any("positions" in filling.needs for filling in fillings[1:])
        return (
            (limits.hops is None or operator.hops <= limits.hops)
            and (limits.symmetry is None or (reads and motions <= {"euclidean", limits.symmetry}))
            and (not limits.large or all(filling.on_blocks and not filling.edge_state_width for filling in fillings))
            and (limits.out_edges or "out_edges" not in operator.needs)
        )

    def _tails(
        self, domain: Choice, head: Names, built: dict[str, Any], candidates: dict[str, list[str]]
    ) -> dict[Names, Any]:
        """Returns the egos and updates that can follow, with what they cost."""
        costs = {}
        state = built["domain"].state_width(self.constraints.hidden)
        for tail in product(candidates["ego"], candidates["update"]):
            if not _requirements_met(domain, head + tail, SLOTS[-2:]):
                continue
            if (key := (*domain.values(), pick(built["update"], 0).width, tail)) not in self._ends:
                whole = self._try_to_build(domain, head + tail)
                fits = whole and pick(whole["update"], 0).width == state
                self._ends[key] = _cost(whole) - _cost(built) if whole and fits else None
            costs[tail] = self._ends[key]
        return {tail: cost for tail, cost in costs.items() if cost is not None}

    def _affordable(self, domain: Choice, head: Names, tails: dict[Names, float]) -> list[Names]:
        if (limit := self.constraints.cost) is None:
            return list(tails)
        built = self._try_to_build(domain, head)
        return [tail for tail, cost in tails.items() if _cost(built) + cost <= limit] if built else []


def _cost(built: Any) -> float:
    return multiply_adds(built, 1, 1, _DEGREE * pick(built["propagation"][0], 0).hops)


def _has_defaults(slot: str, cls: Any) -> bool:
    return not any(option.is_required() for option in options_of(slot, cls).model_fields.values())


def _requirements_met(domain: Choice, names: Names, slots: Names = SLOTS) -> bool:
    """As `rules.check_requirements`, for what these slots require of those that have been chosen."""
    chosen = {slot: FILLINGS[slot][name] for slot, name in zip(SLOTS, (domain["name"], *names), strict=False)}
    required = (pair for slot in slots if slot in chosen for pair in chosen[slot].requires.items())
    return all(other not in chosen or wanted in chosen[other].offers for other, wanted in required)
