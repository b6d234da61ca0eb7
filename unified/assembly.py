"""Builds a layer's fillings in the order of the equation, passing each the widths that the ones before have settled.

That order is also the one in which their weights are drawn from a seed, and in which an optimiser numbers them.
"""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from unified.errors import LayerError, WidthError
from unified.slots import rules
from unified.slots.channels import Channels
from unified.slots.domain import Domain
from unified.slots.filling import Shape
from unified.slots.group import Copies, pick
from unified.slots.mix import Mix
from unified.slots.registry import FILLINGS, Choice, build, resolve
from unified.slots.state import StateParts
from unified.slots.update.before_mix import BEFORE_MIX
from unified.spec import LayerSpec


@dataclass
class Assembly:
    spec: LayerSpec
    shape: Shape

    def build_fillings(self) -> dict[str, nn.Module]:
        """Returns the fillings by slot. Channels, propagation and message are lists, with one for each group."""
        spec = self.spec
        domain = self._build_domain()
        channels = [self.build_one("channels", choices["channels"]) for choices in spec.by_group()]
        self.shape = replace(self.shape, groups=tuple(group.count for group in channels))
        if any(group.paths for group in channels):
            self.shape = replace(self.shape, views=self._count_views(channels))
        propagations = nn.ModuleList()
        messages = nn.ModuleList()
        fillings: dict[str, nn.Module] = {
            "domain": domain,
            "channels": nn.ModuleList(channels),
            "propagation": propagations,
            "message": messages,
        }
        before_mix = self._before_mix_class()
        if before_mix and not before_mix.takes_ego:
            fillings["before_mix"] = BEFORE_MIX.build(spec.update["before_mix"], self.shape)
        mix = fillings["mix"] = self.build_one("mix", spec.mix)
        for index, group in enumerate(channels):
            propagation, message = self._build_group(index, domain, group, mix)
            propagations.append(propagation)
            messages.append(message)
        if sum(bool(pick(filling, 0).edge_state_width) for filling in (*propagations, *messages)) > 1:
            raise LayerError("only one propagation or message of a layer can update the edge states")
        widths = [pick(message, 0).width for message in messages]
        if before_mix:
            groups, widths = before_mix.fit(self.shape, widths)
            self.shape = replace(self.shape, groups=groups)
            mix.shape = replace(mix.shape, groups=groups)
        self.shape = replace(self.shape, mixed=mix.fit(widths))
        if domain.in_turn:
            return fillings | self._build_in_turn(domain.relays)
        num_types = 1 if domain.shared else len(domain.schema.node_types)
        fillings["ego"] = self._build_copies("ego", spec.ego, num_types)
        return fillings | self._build_updates(num_types, pick(fillings["ego"], 0).width)

    def check_choices(self, layout: str) -> None:
        """Checks what the fillings' classes require of each other, and of the states' layout."""
        for choices in self.spec.by_group():
            chosen = {slot: (choice["name"], FILLINGS[slot][choice["name"]]) for slot, choice in choices.items()}
            if before_mix := self._before_mix_class():
                chosen["step before the mix"] = (self.spec.update["before_mix"]["name"], before_mix)
            rules.check_requirements(chosen)
            rules.check_layout(chosen, layout)

    def build_one(self, slot: str, choice: Choice, **settled: Any) -> Any:
        """Builds one filling. `settled` has the fields of `Shape` that are particular to it."""
        schema = self.shape.schema
        rules.check_needs(slot, choice["name"], FILLINGS[slot][choice["name"]].needs, schema)
        built = build(slot, choice, replace(self.shape, **settled))
        rules.check_needs(slot, choice["name"], built.needs, schema)  # Its options may have added some.
        return built

    def _build_copies(self, slot: str, choice: Choice, count: int, **settled: Any) -> Any:
        """Builds `count` of a filling, unless that is 1, or one can serve all the relations."""

        def build_copy(copy: int) -> Any:
            numbered = {"copy": copy} if self.shape.views and count > 1 else {}
            return self.build_one(slot, choice, **settled, **numbered)

        first = build_copy(0)
        if count <= 1 or getattr(first, "relational", False):
            return first
        # Thousands of copies without weights would only slow every walk over the modules. A filling is also the key of
        # its terms along a path, and of its sums over the whole graph, so those keep their copies.
        is_keyed = bool(self.shape.views) or first.global_support
        if slot in ("propagation", "message") and not (is_keyed or first.state_dict()):
            return first
        return Copies([first, *map(build_copy, range(1, count))])

    def _count_views(self, groups: list[Channels]) -> tuple[int, ...]:
        schema = self.shape.schema
        return tuple(sum(group.count_views(schema, ntype) for group in groups) for ntype in schema.node_types)

    def _before_mix_class(self) -> Any:
        choice = self.spec.update["before_mix"]
        return choice and BEFORE_MIX.classes[choice["name"]]

    def _build_domain(self) -> Domain:
        domain = self.build_one("domain", self.spec.domain)
        self.check_choices(domain.layout)
        parts = StateParts.of({"scalars": (self.shape.state,)})
        if domain.layout != "scalars":
            parts = domain.state_parts(self.shape.width)
            width = domain.state_width(self.shape.width)
            if self.shape.state != width:
                raise WidthError(
                    f"the domain slot's states, with their {domain.layout}, have width {width}, not {self.shape.state}"
                )
        self.shape = domain.visible_shape(replace(self.shape, schema=domain.schema, parts=parts))
        return domain

    def _build_group(self, index: int, domain: Domain, channels: Channels, mix: Mix) -> tuple[nn.Module, nn.Module]:
        """Returns the propagation and the message of one group."""
        choices = self.spec.by_group()[index]
        width = self.shape.width
        shares = mix.shares(index)
        if width % shares and channels.even:
            raise LayerError(f"the width {width} (model.hidden) does not divide among {shares} channels (model.heads)")
        copies = len(channels.relations(domain.schema))
        share = -(-width // shares)
        settled: dict[str, Any] = {"channels": channels.count}
        if channels.paths:
            settled |= {"paths": channels.paths, "views": self._count_views([channels])}
        message = self._build_copies("message", choices["message"], copies, **settled, message=share)
        propagation = self._build_copies(
            "propagation", choices["propagation"], copies, **settled, message=pick(message, 0).width
        )
        built = {"domain": domain, "channels": channels, "propagation": propagation, "message": message}
        rules.check_group({slot: (choices[slot]["name"], pick(filling, 0)) for slot, filling in built.items()})
        return propagation, message

    def _build_in_turn(self, relays: bool) -> dict[str, nn.Module]:
        """Returns the egos and updates of two types. The second feeds the first, so it never ends the model."""
        inner = replace(self, shape=replace(self.shape, last=False))
        if relays:
            update = resolve("update", {"name": "sum", "before_mix": self.spec.update["before_mix"]})
            inner.spec = self.spec.model_copy(update={"ego": resolve("ego", "none"), "update": update})
        by_type = []
        for assembly in (self, inner):
            ego = assembly.build_one("ego", assembly.spec.ego)
            by_type.append({"ego": ego} | assembly._build_updates(1, ego.width))
            if (width := by_type[-1]["update"].width) != self.shape.state:
                raise WidthError(f"the domain slot's states keep the width {self.shape.state}, but one becomes {width}")
        return {slot: Copies(built[slot] for built in by_type) for slot in by_type[0]}

    def _build_updates(self, num_types: int, ego_width: int) -> dict[str, nn.Module]:
        """Returns the update of each node type, and its step before the mix if that takes the ego term."""
        choice = self.spec.update
        before_mix = self._before_mix_class()
        if not (before_mix and before_mix.takes_ego):
            return {"update": self._build_copies("update", choice, num_types, kept=ego_width)}
        steps = []
        updates = []
        for _ in range(num_types):
            steps.append(BEFORE_MIX.build(choice["before_mix"], replace(self.shape, kept=ego_width)))
            updates.append(self.build_one("update", choice))
        if num_types == 1:
            return {"before_mix": steps[0], "update": updates[0]}
        return {"before_mix": Copies(steps), "update": Copies(updates)}
