"""What a polynomial filter does to each frequency of a graph."""

from typing import Any

import numpy as np
import torch

from unified.layer import UnifiedLayer
from unified.slots.propagation.fixed import Symmetric
from unified.slots.propagation.polynomial import Polynomial


def responses(layer: UnifiedLayer, frequencies: np.ndarray) -> list[dict[str, Any]]:
    """For each filter: the Laplacian that the frequencies are eigenvalues of, and the factor by which each is scaled.

    Terms that send one message and are added up are one filter. Otherwise each term is a filter of its own.
    """
    filters = []
    for index, group in enumerate(layer.groups()):
        operator = group.propagation
        spectrum = 1 - frequencies
        if isinstance(operator, Symmetric):
            looped = operator.self_loops
            curves = {"all": spectrum}
        elif isinstance(operator, Polynomial) and operator.fixed and operator.self_loop in (0, 1):
            terms = [np.zeros_like(spectrum), np.ones_like(spectrum)]
            for of_product, of_last, of_before in operator.recurrence:
                terms.append((of_product * spectrum + of_last) * terms[-1] + of_before * terms[-2])
            channels = operator.combine(torch.tensor(term, dtype=torch.double)[:, None, None] for term in terms[1:])
            weighted = [channel.detach().flatten().numpy() for channel in channels]
            tied = group.message.channels == 1 and layer.mix.additive == "added"
            curves = {"all": np.sum(weighted, 0)} if tied else {str(k): term for k, term in enumerate(weighted)}
            looped = operator.self_loop == 1
        else:
            continue
        share = 1 if operator.coefficient is None else _number(operator.coefficient)
        about = {"group": index, "laplacian": "L_ref" if looped else "L_sym"}
        filters += [about | {"term": term, "response": (share * curve).tolist()} for term, curve in curves.items()]
    return filters


def _number(value: Any) -> float:
    return value.item() if hasattr(value, "item") else value
