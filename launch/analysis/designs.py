"""`ugnn designs`: counts, lists and samples the layers that can be made."""

import json
from typing import Any

from launch.analysis.example_store import build_example_manifest
from launch.config import Config
from launch.errors import ConfigError
from launch.models.build import build_schema
from partition.store.reader import Store
from unified import LayerSpec
from unified.analysis.space import Constraints, DesignSpace
from unified.slots.registry import FILLINGS, options_of


def designs(config: Config) -> dict[str, Any]:
    """Returns how many layers meet the constraints of the `designs` section, and those that it asks to see."""
    options = config.designs
    if config.store and options.data:
        raise ConfigError("give either `store` or designs.data: each says what data is at hand")
    if options.sample and options.show:
        raise ConfigError("give either designs.sample or designs.show, not both")
    if config.store:
        manifest = Store(config.store).manifest
    else:
        manifest = build_example_manifest([*options.data, "positions"] if options.symmetry else options.data)
    is_large = options.large
    if is_large is None:
        is_large = bool(config.store) and manifest.graphs is None
    has_out_edges = manifest.undirected or manifest.has_reverses or not is_large
    sizes = build_schema(manifest), config.model.hidden, config.model.heads
    space = DesignSpace(Constraints(*sizes, options.hops, options.symmetry, options.cost, is_large, has_out_edges))
    if options.sample:
        specs = space.sample(options.sample, config.seed)
    else:
        specs = [space[index] for index in range(options.skip, min(options.skip + options.show, len(space)))]
    layers = [abbreviate_layer(spec) for spec in specs]
    if config.format == "table":
        layers = [{"model.layer": json.dumps(layer).replace('"', "")} for layer in layers]
    return {"count": len(space), "layers": layers}


def abbreviate_layer(spec: LayerSpec) -> dict[str, Any]:
    """Returns a layer as `model.layer` takes it, without the options that are at their defaults."""
    return {slot: _abbreviate_filling(slot, filling) for slot, filling in spec}


def _abbreviate_filling(slot: str, filling: Any) -> Any:
    if isinstance(filling, list):
        fillings = [_abbreviate_filling(slot, entry) for entry in filling]
        return fillings[0] if len(fillings) == 1 else fillings
    fields = options_of(slot, FILLINGS[slot][filling["name"]]).model_fields
    options = {key: value for key, value in filling.items() if key != "name" and value != fields[key].default}
    return {"name": filling["name"], **options} if options else filling["name"]
