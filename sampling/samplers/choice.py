"""Chooses the sampler that suits a model, a task and a store, and refuses one that cannot work."""

from partition.errors import DataError
from partition.store.manifest import Manifest
from sampling.samplers.base import SAMPLERS, Demands, Sampler
from sampling.samplers.config import SamplerConfig


def choose_sampler(config: SamplerConfig, demands: Demands, manifest: Manifest) -> Sampler:
    """Returns the sampler that the config names, or else the most suitable. Its config has been resolved."""
    candidates = sorted(_build_all(config, demands, manifest), key=lambda sampler: -sampler.priority())
    workable = [sampler for sampler in candidates if sampler.priority() and not sampler.find_obstacle()]
    named = [sampler for sampler in candidates if sampler.name == config.name]
    # If none can work, the obstacle that helps most is that of the most general one.
    general = [sampler for sampler in candidates if sampler.priority() and sampler.feeds_whole_graphs]
    general += [sampler for sampler in reversed(candidates) if sampler.priority()]
    chosen = (named or workable or general)[0]
    if obstacle := chosen.find_obstacle():
        remedies = [f"use sampler.name={sampler.name}" for sampler in workable[:1]]
        if config.temporal:
            remedies.append("set sampler.temporal=false if time does not matter")
        remedy = ", or ".join(remedies) or "leave that out"
        raise DataError(f"sampler.name={chosen.name} cannot work here: {obstacle}; {remedy}")
    if config.weighted and not any("weight" in relation.columns for relation in manifest.relations):
        raise DataError("sampler.weighted needs a `weight` column on the edges, and the store has none")
    return type(chosen)(chosen.resolve_config(), demands, manifest)


def list_suitable_samplers(demands: Demands, manifest: Manifest, temporal: bool | None = None) -> list[str]:
    """Returns the names of those that can work with their default settings."""
    samplers = _build_all(SamplerConfig(temporal=temporal), demands, manifest)
    return [sampler.name for sampler in samplers if not sampler.find_obstacle()]


def _build_all(config: SamplerConfig, demands: Demands, manifest: Manifest) -> list[Sampler]:
    return [sampler(SAMPLERS.narrow(config, sampler.name), demands, manifest) for sampler in SAMPLERS]
