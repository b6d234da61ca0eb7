"""The well-formed assignments of the seven slots: counted, listed and sampled.

One is well formed if it builds, as a first layer and as a later one, and keeps its width, so that any number stack. It
has one group of channels, and each filling has its default options.
"""

import random
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, product
from typing import Any, Literal

import numpy as np
import torch

from unified.analysis.anatomy import count_weights, group_multiply_adds
from unified.analysis.trial_builds import FillingKind, Shapes, Trial, TrialBuilder
from unified.errors import LayerError
from unified.graph import Schema
from unified.slots import rules
from unified.slots.filling import Filling
from unified.slots.group import pick
from unified.slots.registry import FILLINGS, SLOTS, Choice, options_of, resolve
from unified.spec import LayerSpec
from unified.zoo import ZOO

_DEGREE = 10  # at which a layer's cost is reckoned

Candidates = Mapping[str, frozenset[str]]
"""For each slot that is still open, the names of the fillings that may go there."""


@dataclass(frozen=True)
class Constraints:
    schema: Schema = field(default_factory=Schema)
    """The data at hand."""
    hidden: int = 64
    heads: int = 4
    hops: int | None = None
    """The most that a layer reads."""
    symmetry: Literal["euclidean", "rotation", "translation"] | None = None
    """It reads the positions, and respects at least these motions."""
    cost: float | None = None
    """The most multiply-adds for a row with ten in-edges."""
    large: bool = False
    """It works on sampled blocks."""
    out_edges: bool = True
    """They can be read."""

    def allow(self, filling: Filling) -> bool:
        """Tells whether a layer that has this filling can meet the constraints."""
        is_less_symmetric = self.symmetry and "positions" in filling.needs and filling.symmetry > self.symmetry
        return (
            (self.hops is None or filling.hops <= self.hops)
            and not is_less_symmetric  # The weaker symmetries sort last.
            and (not self.large or (filling.on_blocks and not filling.edge_state_width))
            and (self.out_edges or "out_edges" not in filling.needs)
        )


@dataclass(frozen=True, eq=False)
class _Endings:
    """Pairs of an ego and an update, the cheapest first."""

    names: list[tuple[str, str]]
    costs: np.ndarray


@dataclass
class _Product:
    """Layers with one domain, channels and mix: any of the operators, with any of the messages and endings."""

    fixed: dict[str, Any]
    operators: dict[str, Any]
    messages: dict[str, Any]
    endings: _Endings
    num_endings: np.ndarray | None = None
    """Under a limit of cost, how many of the endings each pair of an operator and a message can afford."""

    def __len__(self) -> int:
        if self.num_endings is None:
            return len(self.operators) * len(self.messages) * len(self.endings.names)
        return int(self.num_endings.sum())

    def __getitem__(self, index: int) -> LayerSpec:
        pairs = list(product(self.operators, self.messages))
        counts = [len(self.endings.names)] * len(pairs) if self.num_endings is None else self.num_endings.tolist()
        starts = [0, *accumulate(counts)]
        pair = bisect_right(starts, index) - 1
        propagation, message = pairs[pair]
        ego, update = self.endings.names[index - starts[pair]]
        return LayerSpec.of(**self.fixed, propagation=propagation, message=message, ego=ego, update=update)

    def __contains__(self, names: Mapping[str, str]) -> bool:
        """Takes a name for each slot, and says nothing of the cost."""
        return (
            all(names[slot] == self.fixed[slot] for slot in ("mix", "channels"))
            and names["domain"] == self.fixed["domain"]["name"]
            and names["propagation"] in self.operators
            and names["message"] in self.messages
            and (names["ego"], names["update"]) in self.endings.names
        )


class DesignSpace:
    """The well-formed layers that meet some constraints, as a sequence of `LayerSpec`.

    Slots meet only through widths and declarations. So the fillings of a slot fall into a few kinds, one trial settles
    a whole combination of kinds, and thousands of trials count millions of layers.
    """

    def __init__(self, constraints: Constraints) -> None:
        self.constraints = constraints
        self._builder = TrialBuilder(constraints.schema, constraints.hidden, constraints.heads)
        self._count_weights = cache(count_weights)
        self._narrow = cache(self._narrow_uncached)
        self._endings: dict[Any, _Endings] = {}
        with torch.device("meta"), torch.random.fork_rng([]):
            self._products = [layers for domain in _list_domains() for layers in self._of_domain(domain) if len(layers)]
        self._starts = [0, *accumulate(map(len, self._products))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> LayerSpec:
        if not 0 <= index < len(self):
            raise IndexError(index)
        number = bisect_right(self._starts, index) - 1
        return self._products[number][index - self._starts[number]]

    def sample(self, count: int, seed: int = 0) -> list[LayerSpec]:
        """Draws layers uniformly, and without repeats."""
        return [self[index] for index in random.Random(seed).sample(range(len(self)), min(count, len(self)))]

    def _of_domain(self, domain: Choice) -> Iterator[_Product]:
        limits = self.constraints
        built = self._builder.build_domain(domain)
        is_typed = len(limits.schema.node_types) > 1 or len(limits.schema.relations) > 1
        if built is None or not limits.allow(built):
            return
        if ("types" in built.needs and not is_typed) or (limits.large and built.lifts):
            return
        candidates = {
            slot: frozenset(name for name in _list_fillings(slot) if built.layout in FILLINGS[slot][name].layouts)
            for slot in SLOTS[1:]
        }
        candidates = self._after(candidates, "domain", domain["name"])
        for channels in sorted(candidates["channels"]):
            open_slots = self._after(candidates, "channels", channels)
            # A mix decides which share of the width a message is asked for.
            trials = {mix: self._builder.try_layer(domain, channels=channels, mix=mix) for mix in open_slots["mix"]}
            mixes_by_shapes: dict[Shapes, list[str]] = {}
            for mix in sorted(mix for mix, trial in trials.items() if "message" in trial.shapes):
                mixes_by_shapes.setdefault(trials[mix].shapes["message"], []).append(mix)
            for shapes, mixes in mixes_by_shapes.items():
                for messages in self._list_kinds("message", open_slots, shapes):
                    remaining = self._after({**open_slots, "mix": frozenset(mixes)}, "message", messages.name)
                    yield from self._of_messages(domain, channels, messages, mixes[0], remaining)

    def _of_messages(
        self, domain: Choice, channels: str, messages: FillingKind, any_mix: str, candidates: Candidates
    ) -> Iterator[_Product]:
        names = {"channels": channels, "message": messages.name}
        shapes = self._builder.try_layer(domain, **names, mix=any_mix).shapes
        chosen = {
            "domain": (domain["name"], self._builder.build_domain(domain)),
            "channels": (
                channels,
                self._builder.build_one("channels", resolve("channels", channels), shapes["channels"][-1]),
            ),
            "message": (messages.name, messages.filling),
        }
        if "propagation" not in shapes or not self.constraints.allow(chosen["channels"][1]):
            return
        # Operators that leave the same fillings open to the later slots are taken together.
        operators_by_open_slots: dict[tuple[frozenset[str], ...], dict[str, Any]] = {}
        for operators in self._list_kinds("propagation", candidates, shapes["propagation"]):
            if self._fit_together(chosen | {"propagation": (operators.name, operators.filling)}):
                open_slots = self._after(candidates, "propagation", operators.name)
                operators_by_open_slots.setdefault(tuple(open_slots.values()), {}).update(operators.built)
        trials: dict[str, Trial] = {}
        for open_names, built in operators_by_open_slots.items():
            open_slots = dict(zip(SLOTS[-3:], open_names, strict=True))
            pair_costs = self._cost_pairs(built, messages.built)
            for mix in sorted(open_slots["mix"]):
                head = names | {"propagation": next(iter(built)), "mix": mix}
                if mix not in trials:
                    trials[mix] = self._builder.try_layer(domain, **head)
                if "ego" not in trials[mix].shapes:
                    continue
                built_mix = self._builder.build_one("mix", resolve("mix", mix), trials[mix].shapes["mix"][-1])
                if not self.constraints.allow(built_mix):
                    continue
                mix_cost = self._cost_mix(domain, head)
                endings = self._list_endings(domain, head, trials[mix], self._after(open_slots, "mix", mix))
                layers = _Product({"domain": domain, "channels": channels, "mix": mix}, built, messages.built, endings)
                if self.constraints.cost is not None:
                    layers.num_endings = endings.costs.searchsorted(
                        self.constraints.cost - mix_cost - pair_costs, "right"
                    )
                yield layers

    def _fit_together(self, chosen: rules.Chosen) -> bool:
        pair = chosen["propagation"][1], chosen["message"][1]
        if self.constraints.symmetry and not any("positions" in filling.needs for filling in pair):
            return False
        try:
            rules.check_group(chosen)
        except LayerError:
            return False
        return not all(filling.edge_state_width for filling in pair)

    def _list_endings(self, domain: Choice, head: dict[str, str], trial: Trial, candidates: Candidates) -> _Endings:
        """Returns the egos and updates that can follow the slots up to the mix."""
        shapes = trial.shapes["ego"]
        key = (str(domain), shapes, *candidates.values())
        if key in self._endings:
            return self._endings[key]
        rows = self._builder.build_domain(domain)
        costs = {}
        for egos in self._list_kinds("ego", candidates, shapes):
            update_shapes = self._builder.try_layer(domain, **head, ego=egos.name).shapes["update"]
            for updates in self._list_kinds("update", self._after(candidates, "ego", egos.name), update_shapes):
                width = rows.next_width(updates.filling.width, updates.filling.writes_memory)
                if width != rows.state_width(self.constraints.hidden):
                    continue
                if self._builder.try_layer(domain, **head, ego=egos.name, update=updates.name).fillings:
                    for (ego, built_ego), (update, built_update) in product(egos.built.items(), updates.built.items()):
                        costs[ego, update] = self._count_weights(built_ego) + self._count_weights(built_update)
        names = sorted(costs, key=lambda pair: (costs[pair], pair))
        self._endings[key] = _Endings(names, np.array([costs[pair] for pair in names]))
        return self._endings[key]

    def _list_kinds(self, slot: str, candidates: Candidates, shapes: Shapes) -> list[FillingKind]:
        kinds = self._builder.sort_into_kinds(slot, sorted(candidates[slot]), shapes)
        return [kind for kind in kinds if self.constraints.allow(kind.filling)]

    def _after(self, candidates: Candidates, slot: str, name: str) -> dict[str, frozenset[str]]:
        """Returns the candidates for the other slots once a filling is chosen for this one."""
        return {other: self._narrow(slot, name, other, names) for other, names in candidates.items() if other != slot}

    @staticmethod
    def _narrow_uncached(slot: str, name: str, other: str, names: frozenset[str]) -> frozenset[str]:
        """Keeps the fillings of another slot that offer what this one requires, and require only what it offers."""
        chosen = FILLINGS[slot][name]

        def is_met(requiring: Any, of_slot: str, offering: Any) -> bool:
            return of_slot not in requiring.requires or requiring.requires[of_slot] in offering.offers

        classes = FILLINGS[other]
        return frozenset(
            own for own in names if is_met(chosen, other, classes[own]) and is_met(classes[own], slot, chosen)
        )

    def _cost_pairs(self, operators: dict[str, Any], messages: dict[str, Any]) -> np.ndarray:
        if self.constraints.cost is None:
            return np.zeros(0)
        pairs = product(operators.values(), messages.values())
        return np.array([group_multiply_adds(p, m, 1, 1, _DEGREE * p.hops, self._count_weights) for p, m in pairs])

    def _cost_mix(self, domain: Choice, head: dict[str, str]) -> int:
        """A mix may get its weights only once it knows the messages' width, so it is fitted to this head again."""
        fillings = self.constraints.cost and self._builder.try_layer(domain, **head).fillings
        return count_weights(pick(fillings["mix"], 0)) if fillings else 0


def _list_fillings(slot: str) -> list[str]:
    """Returns those whose options all have defaults."""
    options = {name: options_of(slot, cls).model_fields.values() for name, cls in FILLINGS[slot].items()}
    return [name for name, fields in options.items() if not any(option.is_required() for option in fields)]


def _list_domains() -> list[Choice]:
    """Returns every domain with its defaults, and the points with each kind of state that the catalogue gives them."""
    plain = [resolve("domain", name) for name in _list_fillings("domain")]
    points = [entry.layer.domain for entry in ZOO.values() if entry.layer.domain["name"] == "points"]
    return list({str(domain): domain for domain in [*plain, *points]}.values())
