"""The `sampler` section of a config."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import ByteSize, Field, PositiveInt

from partition.manifest import Manifest
from partition.section import Section
from sampling.blocks import Fanout
from sampling.draws import ALL
from sampling.saint import Method
from unified import LayerError

SamplerName = Literal["neighbor", "labor", "shadow", "cluster", "saint", "full", "graphs", "precomputed"]
Fanouts = list[Annotated[int, Field(ge=ALL, lt=2**31)]]

DRAWING: tuple[SamplerName, ...] = ("neighbor", "labor", "shadow")
"""The samplers that have fanouts."""
_DEFAULT_FANOUTS = (15, 10, 5, 2)  # The last serves every further hop.
_DEFAULT_SHADOW = (10, 5)


class SamplerConfig(Section):
    name: SamplerName | None = None
    """Unset, the one that suits the model."""
    fanouts: Fanouts | None = None
    """One for each hop, the seeds' first; -1 takes all. Unset, 15, 10, 5 and then 2; for `shadow`, 10 and 5."""
    relation_fanouts: dict[str, Fanouts] = {}
    """The same for some relations, by name: `{cites: [5, 0]}`."""
    weighted: bool = False
    """Draw edges in proportion to their weights."""
    temporal: bool = False
    """Never look past an example's time."""
    subgraph_nodes: int | None = Field(default=None, ge=1, lt=2**31)
    """For `cluster` and `saint`. Unset, enough to hold `train.batch_size` examples."""
    method: Method = "walk"
    """What `saint` draws."""
    walk_length: int = Field(default=2, ge=1, le=1024)
    """Of its walks."""
    coverage: PositiveInt = 50
    """The epochs of subgraphs in its pool."""
    cache: float = Field(default=0.2, ge=0)
    """The remote rows that a host keeps, as a share of its own."""
    cache_memory: ByteSize = ByteSize(4 * 10**9)
    """The most that those take on a host."""
    device_memory: ByteSize | None = None
    """For the edges and features that a GPU keeps. Unset, half of what is free."""

    def for_depth(self, depth: int) -> list[int]:
        """A fanout for each of the hops that are drawn, from the seeds outwards."""
        if self.name == "shadow":
            return self.fanouts or list(_DEFAULT_SHADOW)
        if self.fanouts is None:
            return [_DEFAULT_FANOUTS[min(hop, len(_DEFAULT_FANOUTS) - 1)] for hop in range(depth)]
        if depth and len(self.fanouts) != depth:
            raise LayerError(f"sampler.fanouts has {len(self.fanouts)} numbers, but the model reads {depth} hops")
        return self.fanouts[:depth]

    def by_relation(self, fanouts: list[int], manifest: Manifest) -> list[Fanout]:
        """The same, with those that some relations have of their own."""
        table = [fanouts] * len(manifest.relations)
        for name, own in self.relation_fanouts.items():
            if len(own) != len(fanouts):
                raise LayerError(f"sampler.relation_fanouts.{name} has {len(own)} numbers, not {len(fanouts)}")
            for index in manifest.relations_named(name, "sampler.relation_fanouts"):
                table[index] = own
        return list(zip(*table, strict=True)) if self.relation_fanouts else list(fanouts)


def for_blocks(fanouts: Sequence[Fanout], hops: Sequence[int]) -> list[Fanout]:
    """Given each layer's hops from the seeds outwards, adds a fanout of 0 for the block of one that reads none."""
    rest = iter(fanouts)
    return [next(rest) if reads else 0 for reads in hops for _ in range(max(reads, 1))]
