"""The one layer."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from unified.errors import LayerError, WidthError
from unified.graph import Graph
from unified.ops.rows import Rows
from unified.plan import commutes, contribute
from unified.slots.message import Message
from unified.slots.propagation import Propagation, Shape
from unified.slots.registry import build
from unified.spec import LayerSpec


class UnifiedLayer(nn.Module):
    """H' = phi(B(H, H0), MIX over k in K of P_k Psi_k(H)), on the rows of X.

    From "Unifying Graph Neural Networks Through a Common Layer Equation" (arXiv 2608.16097). It maps states
    [sources, in_width] to [destinations, width]. A model's `last` layer leaves out the closing activation.

    >>> layer = UnifiedLayer(LayerSpec.of(propagation="mean", ego="linear"), 8, 16)
    >>> graph = Graph.from_edges(torch.tensor([0, 1]), torch.tensor([2, 2]), 3)
    >>> layer(graph, torch.ones(3, 8)).shape
    torch.Size([3, 16])
    """

    def __init__(
        self,
        spec: LayerSpec,
        in_width: int,
        width: int,
        *,
        heads: int = 4,
        dropout: float = 0.0,
        initial_width: int | None = None,
        last: bool = False,
    ) -> None:
        super().__init__()
        self.domain = build("domain", spec.domain)
        self.channels = [build("channels", channels, heads) for channels, _, _ in spec.groups()]
        self.propagation, self.message = nn.ModuleList(), nn.ModuleList()
        self.mix = build("mix", spec.mix)
        shares = sum(group.count for group in self.channels) if self.mix.concatenates else 1
        if width % shares:
            raise LayerError(f"the width {width} (model.hidden) does not divide among {shares} channels (model.heads)")
        for group, (_, propagation, message) in zip(self.channels, spec.groups(), strict=True):
            self.message.append(sent := build("message", message, in_width, group.count, width // shares))
            self.propagation.append(build("propagation", propagation, Shape(in_width, group.count, sent.width)))
        if len(widths := {message.width for _, message in self.groups()}) > 1:
            raise WidthError(f"the message slot gives the widths {sorted(widths)}, but the mix slot takes just one")
        mixed = shares * widths.pop()
        self.ego = build("ego", spec.ego, in_width, initial_width or in_width, mixed)
        if self.ego.width != mixed:
            raise WidthError(
                f"the ego slot keeps width {self.ego.width}, but the mix slot gives {mixed}; use the ego `linear`"
            )
        self.update = build("update", spec.update, mixed, width, dropout, last)

    def forward(self, graph: Graph, h: Tensor | Rows, h0: Tensor | Rows | None = None) -> Tensor:
        graph = self.domain(graph)
        groups = [contribute(propagation, message, graph, h) for propagation, message in self.groups()]
        mixed = self.mix(torch.cat(groups, dim=1) if len(groups) > 1 else groups[0])
        return self.update(self.ego(h, h0, len(mixed)), mixed)

    def summarize(self, h: Tensor) -> dict[Propagation, Tensor]:
        """What these rows add to each whole-graph sum. Added up, the results make `Population.totals`."""
        return {p: p.summarize(h, message(h)) for p, message in self.groups() if p.global_support}

    @property
    def hops(self) -> int:
        return max(propagation.hops for propagation, _ in self.groups())

    @property
    def global_support(self) -> bool:
        return any(propagation.global_support for propagation, _ in self.groups())

    @property
    def source_degrees(self) -> bool:
        return any(propagation.source_degrees for propagation, _ in self.groups())

    @property
    def reads_in_place(self) -> bool:
        """Whether it only ever sums its sources' rows, so that they need be neither distinct nor copied."""
        return all(p.hops == 0 or commutes(p, message) for p, message in self.groups())

    def groups(self) -> Iterator[tuple[Propagation, Message]]:
        """P and Psi for each group of channels."""
        return zip(self.propagation, self.message, strict=True)  # type: ignore[arg-type]
