"""Checkpoints: safetensors files whose `meta` tensor holds JSON. Nothing is pickled."""

import json
from dataclasses import dataclass
from typing import Any, Literal

import safetensors.torch
import torch
from pydantic import BaseModel
from safetensors import SafetensorError
from torch import Tensor

from partition.errors import DataError
from partition.manifest import Features, Vocabulary

VERSION = 2


class Standing(BaseModel):
    """How far a run has come."""

    step: int = 0
    best_step: int = 0
    best_score: tuple[float, float] | None = None
    """The validation metric and, to break ties, the negated validation loss."""
    stale_epochs: int = 0
    unvalidated: bool = False
    """The step ends an epoch, whose validation is still to come."""


class Target(BaseModel):
    """What a task's head is built from."""

    kind: Literal["class", "multi", "number", "link"]
    classes: Vocabulary = []
    width: int = 1
    features: Features | None = None
    """Those of the examples themselves, if they are edges or graphs."""
    summed: int = 0
    """How many sums of node features the baseline of a graph's label takes; 0 for no baseline."""
    relations: int = 0
    symmetric: bool = False
    loops: bool = False
    """Whether a node can be linked to itself."""


class Meta(BaseModel):
    version: int = VERSION
    settings: dict[str, Any]
    """The keys that decide the weights, with the layer's slots spelled out."""
    store: str
    """The fingerprint of the store that it was trained on."""
    features: dict[str, Features | None]
    """By node type."""
    relations: dict[str, Features | None]
    """In the order of their weights, each with its features if the model reads them."""
    target: Target
    standing: Standing = Standing()
    learnable: dict[str, dict[str, list[str]]] = {}
    """For the groups `model` and `best`, and for each type, the files of its learnable embeddings."""


@dataclass
class Checkpoint:
    meta: Meta
    groups: dict[str, dict[str, Tensor]]
    """Named sets of tensors, such as `model` and `optimizer`."""

    def encode(self) -> bytes:
        tensors = {
            f"{group}/{name}": tensor.detach().to("cpu", copy=True).contiguous()
            for group, members in self.groups.items()
            for name, tensor in members.items()
        }
        meta = torch.frombuffer(bytearray(self.meta.model_dump_json().encode()), dtype=torch.uint8)
        return safetensors.torch.save({**tensors, "meta": meta})

    @classmethod
    def decode(cls, content: bytes, source: str) -> "Checkpoint":
        try:
            tensors = safetensors.torch.load(content)
            raw = json.loads(tensors.pop("meta").numpy().tobytes())
            if raw["version"] not in (1, VERSION):
                raise DataError(f"{source} has format version {raw['version']}; this release reads 1 to {VERSION}")
            checkpoint = cls(Meta.model_validate(_from_version_1(raw) if raw["version"] == 1 else raw), {})
        except (SafetensorError, KeyError, ValueError) as error:
            raise DataError(f"{source} is truncated or damaged ({str(error).splitlines()[0]})") from error
        for key, tensor in tensors.items():
            group, _, name = key.partition("/")
            checkpoint.groups.setdefault(group, {})[name] = tensor
        return checkpoint


def _from_version_1(raw: dict[str, Any]) -> dict[str, Any]:
    """It knew node classification alone, and none of these keys."""
    settings, classes = raw["settings"], raw["classes"]
    settings["sampler"] |= {"weighted": False, "temporal": False}
    settings["train"] |= {"optimizer": "adam", "schedule": "constant", "warmup_steps": 0, "precision": "float32"}
    return raw | {"version": VERSION, "target": {"kind": "class", "classes": classes, "width": len(classes)}}
