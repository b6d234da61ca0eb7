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
class _Remembering(Assembly):
    built: dict[Any, Any] = field(default_factory=dict)

    def _one(self, slot: str, choice: Choice, **settled: Any) -> Any:
        if (key := (slot, *choice.values(), self.shape, *settled.items())) not in self.built:
            try:
                self.built[key] = super()._one(slot, choice, **settled)
            except LayerError:
                self.built[key] = None
        if self.built[key] is None:
            raise LayerError(f"{choice['name']} does not build")
        return self.built[key]


class DesignSpace:
    """A sequence of `LayerSpec`.

    The slots up to the mix meet the ego and the update only through a width, and the propagation meets the mix only
    through names. So it takes thousands of trials to count millions of layers.
    """

    def __init__(self, constraints: Constraints) -> None:
        self.constraints, self._built, self._ends = constraints, dict[Any, Any](), dict[Any, Any]()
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
        """Uniformly, and without repeats."""
        return [self[index] for index in random.Random(seed).sample(range(len(self)), min(count, len(self)))]

    def _try(self, domain: Choice, names: Names, depth: int = 1) -> dict[str, Any] | None:
        """Its fillings, if it builds. With no ego and update given, the result has the width of the mix."""
        given = self.constraints
        slots: Any = {s: self._choices[s][n] for s, n in zip(SLOTS[1:], (*names, "none", "sum"), strict=False)}
        spec = LayerSpec.model_construct(domain=domain, **slots | {slot: [slots[slot]] for slot in SLOTS[1:4]})
        shape = Shape(given.hidden, given.hidden, given.hidden, given.heads, depth=depth, schema=given.schema)
        try:
            state = _Remembering(spec, shape, self._built)._one("domain", domain).state_width(given.hidden)
            return _Remembering(spec, replace(shape, state=state, initial=state), self._built).fillings()
        except LayerError:
            return None

    def _of_domain(self, domain: Choice) -> Iterator[tuple[Choice, Names, list[Names]]]:
        given, bare = self.constraints, self._try(domain, ("one", "identity", "identity", "sum"))
        typed = len(given.schema.node_types) > 1 or len(given.schema.relations) > 1
        if bare is None or ("types" in bare["domain"].needs and not typed) or (given.large and bare["domain"].lifts):
            return
        layout = bare["domain"].layout
        own = {s: [name for name in self._choices[s] if layout in FILLINGS[s][name].layouts] for s in SLOTS[1:]}
        for channels, message in product(own["channels"], own["message"]):

            def head(operator: str, mix: str, ends: Names = (channels, message)) -> Names:
                return ends[0], operator, ends[1], mix

            def works(operator: str, mix: str, head: Callable[..., Names] = head) -> Any:
                names = head(operator, mix)
                return _named_well(domain, names) and self._try(domain, names, 0) and self._try(domain, names)

            if not (first := next((pair for pair in product(own["propagation"], own["mix"]) if works(*pair)), None)):
                continue
            operators = [p for p in own["propagation"] if self._allows(works(p, first[1]))]
            for mix, built in ((mix, works(first[0], mix)) for mix in own["mix"]):
                if not built or (given.large and not built["mix"].on_blocks):
                    continue
                tails = self._tails(domain, head(first[0], mix), built, own)
                for names in (head(p, mix) for p in operators if _named_well(domain, head(p, mix))):
                    if kept := self._affordable(domain, names, tails):
                        yield domain, names, kept

    def _allows(self, built: dict[str, Any] | None) -> bool:
        if not built:
            return False
        given, operator = self.constraints, pick(built["propagation"][0], 0)
        fillings = built["domain"], operator, pick(built["message"][0], 0)
        motions = {own.symmetry for own in fillings if "positions" in own.needs}
        reads = any("positions" in own.needs for own in fillings[1:])
        return (
            (given.hops is None or operator.hops <= given.hops)
            and (given.symmetry is None or (reads and motions <= {"euclidean", given.symmetry}))
            and (not given.large or all(own.on_blocks for own in fillings))
            and (given.out_edges or "out_edges" not in operator.needs)
        )

    def _tails(self, domain: Choice, head: Names, built: dict[str, Any], own: dict[str, list[str]]) -> dict[Names, Any]:
        """The egos and updates that can follow, with what they cost."""
        found, state = {}, built["domain"].state_width(self.constraints.hidden)
        for tail in product(own["ego"], own["update"]):
            if not _named_well(domain, head + tail, SLOTS[-2:]):
                continue
            if (key := (*domain.values(), pick(built["update"], 0).width, tail)) not in self._ends:
                whole = self._try(domain, head + tail)
                fits = whole and pick(whole["update"], 0).width == state
                self._ends[key] = _cost(whole) - _cost(built) if whole and fits else None
            found[tail] = self._ends[key]
        return {tail: cost for tail, cost in found.items() if cost is not None}

    def _affordable(self, domain: Choice, head: Names, tails: dict[Names, float]) -> list[Names]:
        if (limit := self.constraints.cost) is None:
            return list(tails)
        built = self._try(domain, head)
        return [tail for tail, cost in tails.items() if _cost(built) + cost <= limit] if built else []


def _cost(built: Any) -> float:
    return multiply_adds(built, 1, 1, _DEGREE * pick(built["propagation"][0], 0).hops)


def _has_defaults(slot: str, cls: Any) -> bool:
    return not any(option.is_required() for option in options_of(slot, cls).model_fields.values())


def _named_well(domain: Choice, names: Names, slots: Names = SLOTS) -> bool:
    """As `rules.check_names`, for what these slots ask of those that have been chosen."""
    chosen = dict(zip(SLOTS, (domain["name"], *names), strict=False))
    wishes = (wish for slot in slots if slot in chosen for wish in FILLINGS[slot][chosen[slot]].only_with.items())
    return all(other not in chosen or chosen[other] in allowed for other, allowed in wishes)
