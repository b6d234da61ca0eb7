"""An entry of the catalogue."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal

from unified.errors import LayerError
from unified.spec import LayerSpec

Family = Literal["spatial", "attention", "spectral", "transformer", "heterogeneous", "higher_order", "geometric"]
Fidelity = Literal["exact", "variant"]
TRAINING_KEYS = ("lr", "weight_decay", "optimizer", "clip", "warmup_steps")
"""The keys of `train` for which an architecture may have defaults. The length of training is not among them."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: Family
    name: str
    paper: str
    layer: LayerSpec
    """Its layer or, if it has stages, that of the main stack."""
    lacks: str = ""
    """The ideas of its paper that it does not have. With any, it is a variant."""
    departure: str = ""
    """How else it differs from its paper, or which of the paper's forms it is."""
    oracle: str = ""
    """The library's class that the tests compare it with. Without one, they use a transcription of its formulas."""
    source: str = ""
    """Where its formulas were read, if not in the oracle: the authors' repository, or another's."""
    suits: Literal["nodes", "graphs"] = "nodes"
    """Whether it is made for the nodes of one graph, or for sets of small graphs."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """Its values for the keys of `model`."""
    pooling: str = "sum"
    """Its `model.pooling` in a graph task. That is not among its `defaults`, which also serve tasks on nodes."""
    training: dict[str, Any] = field(default_factory=dict)
    """Its values for some of the `TRAINING_KEYS`."""
    typed_slots: dict[str, Any] = field(default_factory=dict)
    """The slots that change on a graph with several node types or relations, if it is also defined there."""
    stages: list[dict[str, Any]] | None = None
    """As `model.stages` takes them, but that one stack may be marked `main`."""

    @property
    def fidelity(self) -> Fidelity:
        return "variant" if self.lacks else "exact"

    @property
    def main_position(self) -> int:
        """The place of the main stack among all its stages' stacks and towers."""
        if self.stages is None:
            return 0
        main = _find_main_stack(self.stages)
        return [stack is main for stack in _list_stacks(self.stages)].index(True)

    def build_stages(self, changed_slots: dict[str, Any]) -> list[dict[str, Any]]:
        """Returns its stages as `model.stages` takes them, with these slots changed in the main stack."""
        assert self.stages is not None
        stages = deepcopy(self.stages)
        main = _find_main_stack(stages)
        main["layer"] = main["layer"] | changed_slots
        main.pop("main", None)
        return stages


def entry(family: Family, name: str, paper: str, **keys: Any) -> Architecture:
    """Makes an entry from the fields of `Architecture`, with either the seven slots or `stages`.

    Each stack of the stages spells out its `layer`. At least one has `layers: None`, and so follows `model.layers`.
    The main stack, whose slots `model.layer` changes, is the one that has `main: True`, or else the first of those.
    """
    slots = {slot: keys.pop(slot) for slot in LayerSpec.model_fields if slot in keys}
    if stages := keys.get("stages"):
        if slots:
            raise LayerError(f"{name} has stages, so its slots belong in each stage's `layer`")
        if not _list_deep_stacks(stages):
            raise LayerError(f"{name} would ignore model.layers; give one of its stages `layers: None`")
        slots = _find_main_stack(stages)["layer"]
    if unknown := set(keys.get("training", ())) - set(TRAINING_KEYS):
        raise LayerError(f"{name} cannot set train.{min(unknown)}, only {', '.join(TRAINING_KEYS)}")
    return Architecture(family=family, name=name, paper=paper, layer=LayerSpec.of(**slots), **keys)


def of(name: str, **options: Any) -> dict[str, Any]:
    """Returns a filling with options, as a slot takes it."""
    return {"name": name, **options}


def _list_stacks(stages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [stack for stage in stages for stack in stage.get("towers") or stage.get("cycle") or [stage]]


def _list_deep_stacks(stages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the stacks whose depth follows `model.layers`, by their own `layers` or by their stage's."""
    return [
        stack
        for stage in stages
        for stack in _list_stacks([stage])
        if None in (stage.get("layers", 1), stack.get("layers", 1))
    ]


def _find_main_stack(stages: list[dict[str, Any]]) -> dict[str, Any]:
    marked = [stack for stack in _list_stacks(stages) if stack.get("main")]
    return (marked or _list_deep_stacks(stages))[0]
