"""`ugnn designs`: counts, lists and samples the layers that can be made."""

import json
from typing import Any

from launch.analysis.assumed import assumed
from launch.config import Config
from launch.errors import ConfigError
from launch.models.build import schema_of
from partition.store.reader import Store
from unified import LayerSpec
from unified.analysis.space import Constraints, DesignSpace
from unified.slots.registry import resolve


def designs(config: Config) -> dict[str, Any]:
    own = config.designs
    if config.store and own.data:
        raise ConfigError("give either `store` or designs.data: each says what data is at hand")
    if own.sample and own.show:
        raise ConfigError("give either designs.sample or designs.show, not both")
    data = [*own.data, *["positions"] * bool(own.symmetry)]
    manifest = Store(config.store).manifest if config.store else assumed(data)
    large = manifest.graphs is None and bool(config.store) if own.large is None else own.large
    sizes = schema_of(manifest), config.model.hidden, config.model.heads
    out_edges = manifest.undirected or manifest.has_reverses or not large
    space = DesignSpace(Constraints(*sizes, own.hops, own.symmetry, own.cost, large, out_edges))
    listed = [space[index] for index in range(own.skip, min(own.skip + own.show, len(space)))]
    layers = list(map(brief, space.sample(own.sample, config.seed) or listed))
    if config.format == "table":
        return {"count": len(space), "layers": [{"model.layer": json.dumps(own).replace('"', "")} for own in layers]}
    return {"count": len(space), "layers": layers}


def brief(spec: LayerSpec) -> dict[str, Any]:
    """As `model.layer` takes it, without the options that are at their defaults."""

    def short(slot: str, choice: Any) -> Any:
        if isinstance(choice, list):
            return short(slot, choice[0]) if len(choice) == 1 else [short(slot, entry) for entry in choice]
        usual = resolve(slot, choice["name"])
        options = {key: value for key, value in choice.items() if value != usual[key]}
        return {"name": choice["name"], **options} if options else choice["name"]

    return {slot: short(slot, choice) for slot, choice in spec}
