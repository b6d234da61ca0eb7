"""Builds a layer's fillings in the order of the equation, passing each the widths that the ones before have settled."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from unified.errors import LayerError, WidthError
from unified.slots import rules
from unified.slots.filling import Shape
from unified.slots.group import Copies, pick
from unified.slots.registry import FILLINGS, Choice, build
from unified.spec import LayerSpec


@dataclass
class Assembly:
    spec: LayerSpec
    shape: Shape

    def _one(self, slot: str, choice: Choice, **settled: Any) -> Any:
        schema = self.shape.schema
        rules.check_needs(slot, choice["name"], FILLINGS[slot][choice["name"]].needs, schema)
        built = build(slot, choice, replace(self.shape, **settled))
        rules.check_needs(slot, choice["name"], built.needs, schema)
        return built

    def _each(self, slot: str, choice: Choice, count: int, **settled: Any) -> Any:
        """`count` of them, unless that is 1 or the filling tells relations apart itself."""
        first = self._one(slot, choice, **settled)
        if count <= 1 or getattr(first, "relational", False):
            return first
        return Copies([first, *(self._one(slot, choice, **settled) for _ in range(count - 1))])

    def fillings(self) -> dict[str, nn.Module]:
        """By slot. Channels, propagation and message have one for each group."""
        spec, domain = self.spec, self._one("domain", self.spec.domain)
        for choices in spec.by_group():
            names = {slot: choice["name"] for slot, choice in choices.items()}
            classes = {slot: FILLINGS[slot][name] for slot, name in names.items()}
            rules.check_names(names, classes)
            rules.check_layout({slot: (name, domain) for slot, name in names.items()}, classes)
        self.shape = replace(self.shape, schema=domain.schema)
        if domain.layout != "scalars" and self.shape.state != (width := domain.state_width(self.shape.width)):
            raise WidthError(
                f"the domain slot's states, with their {domain.layout}, have width {width}, not {self.shape.state}"
            )
        channels = [self._one("channels", choices["channels"]) for choices in spec.by_group()]
        self.shape = replace(self.shape, groups=tuple(group.count for group in channels))
        mix, propagations, messages = self._one("mix", spec.mix), nn.ModuleList(), nn.ModuleList()
        for index, (group, choices) in enumerate(zip(channels, spec.by_group(), strict=True)):
            width, shares = self.shape.width, mix.shares(index)
            if width % shares and group.even:
                raise LayerError(
                    f"the width {width} (model.hidden) does not divide among {shares} channels (model.heads)"
                )
            count = len(group.relations(domain.schema))
            messages.append(
                sent := self._each(
                    "message", choices["message"], count, channels=group.count, message=-(-width // shares)
                )
            )
            settled = {"channels": group.count, "message": pick(sent, 0).width}
            propagations.append(operator := self._each("propagation", choices["propagation"], count, **settled))
            built = {"domain": domain, "channels": group, "propagation": pick(operator, 0), "message": pick(sent, 0)}
            rules.check_group({slot: (choices[slot]["name"], filling) for slot, filling in built.items()})
        mixed = mix.fit([pick(sent, 0).width for sent in messages])
        types = 1 if domain.shared else len(domain.schema.node_types)
        ego = self._each("ego", spec.ego, types, mixed=mixed)
        update = self._each("update", spec.update, types, mixed=mixed, kept=pick(ego, 0).width)
        return {
            "domain": domain,
            "channels": nn.ModuleList(channels),
            "propagation": propagations,
            "message": messages,
            "mix": mix,
            "ego": ego,
            "update": update,
        }
