"""A layer's equation, families, support and cost, from what its fillings declare."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from unified.catalogue import spelled
from unified.execution.ordering import commutes
from unified.graph import Graph
from unified.layer import UnifiedLayer
from unified.slots.group import pick
from unified.slots.propagation import Local, Propagation
from unified.slots.propagation.eigenbasis import Eigenbasis
from unified.slots.propagation.polynomial import Polynomial
from unified.slots.registry import FILLINGS, SLOTS
from unified.spec import LayerSpec


def slots_of(spec: LayerSpec) -> dict[str, str]:
    """Returns each slot's fillings as text."""
    return {slot: spelled(slot, given) for slot, given in spec}


def meanings(spec: LayerSpec) -> dict[str, str]:
    """Returns, by slot, the first paragraph of each filling's description."""
    by_name: dict[str, dict[str, None]] = {slot: {} for slot in SLOTS}
    for choices in spec.by_group():
        for slot, choice in choices.items():
            text = inspect.getdoc(FILLINGS[slot][choice["name"]]) or ""
            by_name[slot][" ".join(text.partition("\n\n")[0].split())] = None
    return {slot: " ".join(texts) for slot, texts in by_name.items()}


def differences(spec: LayerSpec, other: LayerSpec) -> dict[str, tuple[str, str]]:
    """Returns the slots in which two layers differ, with the filling of each."""
    ours = slots_of(spec)
    theirs = slots_of(other)
    return {slot: (ours[slot], theirs[slot]) for slot in SLOTS if ours[slot] != theirs[slot]}


def equation(layer: UnifiedLayer) -> str:
    """Writes the layer equation with the fillings' names in their places.

    >>> equation(UnifiedLayer("sage", 8, 8))
    "H' = activation(linear(H), sum{P[mean] linear(H)}), on nodes"
    """
    terms = []
    spec = layer.spec
    for group, choices in zip(layer.groups(), spec.by_group(), strict=True):
        channels, operator, message = (choices[slot]["name"] for slot in ("channels", "propagation", "message"))
        k = "" if channels == "one" else "_k"
        sent = f"{message}{k * (group.message.channels > 1 or group.channels.by_relation)}"
        term = f"P{k}[{operator}] {sent}{'(h_i, h_j, e)' if group.message.per_edge else '(H)'}"
        terms.append(term + f" for k in {channels}" * bool(k))
    ego = "" if spec.ego["name"] == "none" else f"{spec.ego['name']}({'H0' if layer.reads_initial else 'H'}), "
    channels = "; ".join(terms)
    if before_mix := spec.update["before_mix"]:
        takes_ego = pick(layer.get_submodule("before_mix"), 0).takes_ego
        channels = f"{before_mix['name']}({ego * takes_ego}{channels})"
        ego = "" if takes_ego else ego
    return f"H' = {spec.update['name']}({ego}{spec.mix['name']}{{{channels}}}), on {spec.domain['name']}"


def families(layer: UnifiedLayer) -> list[str]:
    """Returns the families that the layer belongs to, by which slots it specialises. They overlap."""
    operators = [group.propagation for group in layer.groups()]
    reaching = any(p.global_support and not p.linear for p in operators) or "expander" in layer.needs
    offers_transformer = any("transformer_attention" in getattr(module, "offers", ()) for module in layer.modules())
    lifted = (layer.domain.lifts or not layer.domain.on_blocks) and "tokens" not in layer.domain.offers
    offers_attention = any("attention" in getattr(module, "offers", ()) for module in layer.modules())
    by_name = {
        "spatial": any(_walks(p) and (p.linear or not (isinstance(p, Local) or p.global_support)) for p in operators),
        "attention": offers_attention or any(isinstance(p, Local) and not p.linear for p in operators),
        "spectral": any(isinstance(p, Polynomial | Eigenbasis) for p in operators),
        "transformer": (reaching and not lifted) or offers_transformer,
        "heterogeneous": "types" in layer.needs and not lifted,
        "higher_order": lifted,
        "geometric": layer.symmetry is not None,
    }
    return [family for family, belongs in by_name.items() if belongs]


def _walks(operator: Propagation) -> bool:
    """It follows edges, and is no filter of frequencies."""
    return operator.hops > 0 and not isinstance(operator, Polynomial | Eigenbasis)


def support(layer: UnifiedLayer, graph: Graph) -> Tensor:
    """Returns whether row i of the result may depend on row j, for a small whole graph's nodes, type after type."""
    counts = torch.tensor([0, *graph.num_dst.values()]).cumsum(0).tolist()
    firsts = dict(zip(graph.num_dst, counts, strict=False))
    reach = torch.eye(counts[-1])
    if layer.global_support:
        index = torch.cat([graph.batch[ntype].index for ntype in firsts]) if graph.batch else torch.zeros(counts[-1])
        return index[:, None] == index
    step = reach.clone()
    for (src_type, _, dst_type), edges in graph.relations.items():
        step[firsts[dst_type] + edges.targets, firsts[src_type] + edges.sources] = 1
    step = step + step.T if "out_edges" in layer.needs else step
    for _ in range(layer.hops):
        reach = (step @ reach).clamp(max=1)
    return reach > 0


def multiply_adds(slots: Mapping[str, Any], rows: float, sources: float, edges: float) -> float:
    """Estimates the cost of a layer's forward pass, counting each weight once for each row or edge that it meets."""
    by_row = ("before_mix", "mix", "ego", "update")
    total = rows * sum(count_weights(pick(slots[slot], 0)) for slot in by_row if slot in slots)
    for operators, messages in zip(slots["propagation"], slots["message"], strict=True):
        total += group_multiply_adds(operators, messages, rows, sources, edges)
    return total


def count_weights(filling: nn.Module) -> int:
    return sum(weight.numel() for weight in filling.parameters())


def group_multiply_adds(
    operators: nn.Module,
    messages: nn.Module,
    rows: float,
    sources: float,
    edges: float,
    count: Callable[[nn.Module], int] = count_weights,
) -> float:
    """Returns the share of `multiply_adds` that one group's propagation and message take."""
    operator = pick(operators, 0)
    message = pick(messages, 0)
    late = commutes(operator, message) or (operator.defers and message.has_matrix) or not operator.hops
    total = count(messages) * (edges if message.per_edge else rows if late else sources)
    total += count(operators) * (sources if operator.hops else rows)
    return total + edges * message.width * (1 if operator.separate else message.channels) * bool(operator.hops)
