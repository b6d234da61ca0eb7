"""The sampler for models such as SGC and SIGN, whose filtered features are computed once, before training."""

from collections.abc import Sequence

from sampling.batch import Batch
from sampling.neighbors.blocks import BlockSampler, Fanout
from sampling.samplers.base import Sampler, register_sampler


@register_sampler("precomputed")
class HopFeatureSampler(Sampler):
    """A batch holds its seeds and no edges. The loader adds the seeds' hop features."""

    uses_hop_features = True

    def priority(self) -> int:
        return 0 if self.config.fanouts else 3

    def find_obstacle(self) -> str | None:
        if obstacle := super().find_obstacle():
            return obstacle
        if self.demands.removes_examples:
            return "a step's edges could not leave the hop features"
        if not self.demands.has_hop_features:
            return (
                "hop features serve one layer that filters stored features, with no encoder or input dropout before it"
            )
        return None

    def draw_blocks(self, batch: Batch, blocks: BlockSampler, fanouts: Sequence[Fanout], key: int) -> None:
        batch.blocks, batch.inputs = blocks.expand(batch.seeds, [0], key)
