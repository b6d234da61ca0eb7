"""Carries weights over to a graph with other relations or node types, matching them by name.

A module keeps what it has for each relation either in a list of submodules, or along one dimension of a tensor. We
find those places by building the module once more with one further relation, and seeing what has grown. So no filling
has to declare them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn


@dataclass
class Axis:
    """The relations, or the node types, before and now."""

    before: Sequence[str]
    now: Sequence[str]
    grown: nn.Module
    """The new module, built for one more of them. It may be on the meta device."""

    def old_index(self, index: int) -> int | None:
        name = self.now[index]
        return self.before.index(name) if name in self.before else None


def transfer_weights(old: Mapping[str, Tensor], module: nn.Module, axes: Sequence[Axis]) -> dict[str, Tensor]:
    """Returns a state dict for `module`. What belongs to a new relation or type keeps the module's fresh values.

    Whatever cannot be matched is passed on as it is, or left out, for `load_state_dict` to refuse.
    """
    grown_states = [axis.grown.state_dict() for axis in axes]
    state = {}
    for name, fresh in module.state_dict().items():
        old_name = _find_old_name(name, module, axes)
        if old_name is None:
            state[name] = fresh
        elif old_name in old:
            state[name] = old[old_name]
            for axis, grown in zip(axes, grown_states, strict=True):
                state[name] = _match_rows(state[name], fresh, grown.get(name, fresh), axis)
    return state


def _find_old_name(name: str, module: nn.Module, axes: Sequence[Axis]) -> str | None:
    """Renumbers the lists of submodules along a weight's path. Returns None if the weight is of something new."""
    path = name.split(".")
    old_path = []
    for depth, step in enumerate(path):
        parent = ".".join(path[:depth])
        axis = next((axis for axis in axes if _has_entry_for_each(module, parent, axis)), None)
        if axis is None:
            old_path.append(step)
        elif (index := axis.old_index(int(step))) is None:
            return None
        else:
            old_path.append(str(index))
    return ".".join(old_path)


def _has_entry_for_each(module: nn.Module, path: str, axis: Axis) -> bool:
    entries = module.get_submodule(path)
    if not isinstance(entries, nn.ModuleList) or len(entries) != len(axis.now):
        return False
    return len(list(axis.grown.get_submodule(path).children())) == len(entries) + 1


def _match_rows(old: Tensor, fresh: Tensor, grown: Tensor, axis: Axis) -> Tensor:
    for dim, (size, grown_size) in enumerate(zip(fresh.shape, grown.shape, strict=False)):
        expected = (*fresh.shape[:dim], len(axis.before), *fresh.shape[dim + 1 :])
        if size == len(axis.now) and grown_size == size + 1 and old.shape == expected:
            matched = fresh.clone()
            for index in range(size):
                if (old_index := axis.old_index(index)) is not None:
                    matched.select(dim, index).copy_(old.select(dim, old_index))
            return matched
    return old
