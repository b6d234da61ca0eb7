"""The maps from each node type's features to the scalars of H0."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from unified.graph.runs import Runs
from unified.ops.rows import concatenate_rows, dense
from unified.slots.bundled import CopiesByRun
from unified.slots.filling import States
from unified.slots.maps import glorot
from unified.slots.update.base import Closing


class Encoder(nn.Module):
    """Maps one node type's features to the scalars of H0. A type without features starts from the bias alone.

    Unless it is `linear`, relu and dropout follow the map.
    """

    def __init__(self, in_width: int, width: int, dropout: float, linear: bool) -> None:
        super().__init__()
        self.map = glorot(in_width, width) if in_width else None
        self.activation = Closing(width, "relu", "none", dropout, last=linear)
        if not in_width:
            nn.init.uniform_(self.activation.bias)

    def forward(self, features: Tensor) -> Tensor:
        if self.map is None:
            return self.activation(None, features.new_zeros(len(features), len(self.activation.bias)))
        return self.activation(None, self.map(features))


def encode_together(encoders: Mapping[str, Any], features: States) -> dict[str, Tensor]:
    """Returns what each type's encoder gives, with one grouped product for all the types whose widths agree."""
    by_width = defaultdict(list)
    for ntype, rows in features.items():
        by_width[rows.shape[1], rows.dtype].append(ntype)
    encoded: dict[str, Tensor] = {}
    for (in_width, _), ntypes in by_width.items():
        if len(ntypes) == 1 or not in_width:
            encoded.update({ntype: encoders[ntype](dense(features[ntype])) for ntype in ntypes})
            continue
        x = dense(concatenate_rows([features[ntype] for ntype in ntypes]))
        sizes = [len(features[ntype]) for ntype in ntypes]
        copies = CopiesByRun.of([encoders[ntype] for ntype in ntypes], Runs.of_lengths(sizes, x.device))
        mapped = copies.linear(x, "map")
        closed = encoders[ntypes[0]].activation.of_terms_by_run(copies.parts("activation"), [mapped])
        encoded.update(zip(ntypes, closed.split(sizes), strict=True))
    return {ntype: encoded[ntype] for ntype in features}
