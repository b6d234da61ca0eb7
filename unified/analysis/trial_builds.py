"""Builds many layers without weights, to learn which fillings fit together."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from unified.assembly import Assembly
from unified.errors import LayerError
from unified.graph import Schema
from unified.slots.filling import Filling, Shape
from unified.slots.registry import FILLINGS, SLOTS, Choice, base_class, resolve
from unified.spec import LayerSpec

_DEPTHS = (0, 1)  # A filling may differ in a model's first layer.
_NEUTRAL = {"propagation": "identity", "message": "identity", "mix": "sum", "ego": "none", "update": "sum"}
"""What stands in the slots that a trial is not about."""

Shapes = tuple[Shape, ...]
"""What one slot's filling is built for, at each depth."""


@dataclass(eq=False)
class FillingKind:
    """Fillings of one slot that declare the same and have one width, so that any can stand in for another."""

    slot: str
    built: dict[str, Filling] = field(default_factory=dict)
    """Each of them, by name."""

    @property
    def name(self) -> str:
        return next(iter(self.built))

    @property
    def filling(self) -> Any:
        return self.built[self.name]


@dataclass
class Trial:
    fillings: dict[str, Any] | None
    """By slot, or None if the layer does not build."""
    shapes: dict[str, Shapes]
    """Those of the slots that the build reached, even if it then failed."""


class TrialBuilder:
    """Each filling is built once for each shape, however many trials use it. Use it under the `meta` device."""

    def __init__(self, schema: Schema, hidden: int, heads: int) -> None:
        self._shape = Shape(hidden, hidden, hidden, heads, schema=schema)
        self._built: dict[tuple[str, Shape], dict[str, Any]] = {}
        self._kinds: dict[tuple[str, Shapes, tuple[str, ...]], list[FillingKind]] = {}

    def build_one(self, slot: str, choice: Choice, shape: Shape) -> Any:
        """Returns the filling, or None if it does not build for this shape."""
        built = self._built.setdefault((slot, shape), {})
        key = str(choice) if slot == "domain" else choice["name"]
        if key not in built:
            try:
                built[key] = Assembly(_spell_out(choice, {}), shape).build_one(slot, choice)
            except LayerError:
                built[key] = None
        return built[key]

    def build_domain(self, domain: Choice) -> Any:
        return self.build_one("domain", domain, self._shape)

    def try_layer(self, domain: Choice, **names: str) -> Trial:
        """Builds a layer at each depth, without checking what its fillings require of each other."""
        width = self.build_domain(domain).state_width(self._shape.width)
        spec = _spell_out(domain, _NEUTRAL | names)
        assemblies = [
            _TrialAssembly(spec, replace(self._shape, state=width, initial=width, depth=depth), self)
            for depth in _DEPTHS
        ]
        results = [assembly.try_to_build() for assembly in assemblies]
        reached = [slot for slot in SLOTS if all(slot in assembly.shapes for assembly in assemblies)]
        shapes = {slot: tuple(assembly.shapes[slot] for assembly in assemblies) for slot in reached}
        return Trial(results[-1] if all(results) else None, shapes)

    def sort_into_kinds(self, slot: str, names: Iterable[str], shapes: Shapes) -> list[FillingKind]:
        """Returns those of a slot's fillings that build for these shapes, by kind."""
        key = slot, shapes, tuple(names)
        if key not in self._kinds:
            kinds: dict[str, FillingKind] = {}
            for name in key[2]:
                at_each_depth = [self.build_one(slot, _default_choice(slot, name), shape) for shape in shapes]
                if None not in at_each_depth:
                    declared = str([_read_declarations(slot, filling) for filling in at_each_depth])
                    kinds.setdefault(declared, FillingKind(slot)).built[name] = at_each_depth[-1]
            self._kinds[key] = list(kinds.values())
        return self._kinds[key]


@dataclass
class _TrialAssembly(Assembly):
    builder: TrialBuilder
    shapes: dict[str, Shape] = field(default_factory=dict)

    def try_to_build(self) -> dict[str, Any] | None:
        try:
            return self.build_fillings()
        except LayerError:
            return None

    def check_choices(self, layout: str) -> None:
        """The design space has done that, for the slots that the trial is about."""

    def build_one(self, slot: str, choice: Choice, **settled: Any) -> Any:
        shape = replace(self.shape, **settled) if settled else self.shape
        self.shapes.setdefault(slot, shape)
        built = self.builder.build_one(slot, choice, shape)
        if built is None:
            raise LayerError(f"{choice['name']} does not build")
        return built


def _default_choice(slot: str, name: str) -> Choice:
    return _resolve_once(slot, name, FILLINGS[slot][name])


@cache
def _resolve_once(slot: str, name: str, cls: type) -> Choice:
    """The class is part of the key, since a plugin may be loaded again."""
    return resolve(slot, name)


def _spell_out(domain: Choice, names: Mapping[str, str]) -> LayerSpec:
    slots: dict[str, Any] = {slot: _default_choice(slot, name) for slot, name in names.items()}
    grouped: dict[str, Any] = {slot: [slots[slot]] for slot in ("channels", "propagation", "message") if slot in slots}
    slots |= grouped
    return LayerSpec.model_construct(domain=domain, **slots)


def _read_declarations(slot: str, filling: Filling) -> list[Any]:
    values = [getattr(filling, name, None) for name in _list_declarations(slot)]
    return [sorted(value) if isinstance(value, frozenset) else value for value in values]


@cache
def _list_declarations(slot: str) -> list[str]:
    """Returns the attributes that a slot's base class gives plain values, but for those that only the planner reads."""
    attributes = vars(Filling) | vars(base_class(slot))
    plain = [name for name, value in attributes.items() if isinstance(value, int | str | frozenset | dict)]
    for_planner = ("linear", "fixed", "defers", "has_matrix", "divisible", "equivariant", "global_support", "layouts")
    for_bundles = ("takes_bundles", "zero_without_edges")
    return ["width", *(name for name in plain if not name.startswith("_") and name not in for_planner + for_bundles)]
