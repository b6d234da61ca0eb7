"""The samplers, one registered class each. Subclass `Sampler` or `NeighborSampler` to add your own."""

from sampling.samplers import cluster, hop_features, neighbor, saint, whole  # noqa: F401  (they register themselves)
from sampling.samplers.base import SAMPLERS, Batching, Demands, Sampler, register_sampler
from sampling.samplers.choice import choose_sampler, list_suitable_samplers
from sampling.samplers.config import SamplerConfig
from sampling.samplers.neighbor import NeighborSampler

__all__ = [
    "SAMPLERS",
    "Batching",
    "Demands",
    "NeighborSampler",
    "Sampler",
    "SamplerConfig",
    "choose_sampler",
    "list_suitable_samplers",
    "register_sampler",
]
