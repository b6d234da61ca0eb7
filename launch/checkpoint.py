"""Checkpoints: safetensors files whose `meta` tensor holds JSON. Nothing is pickled."""

import json
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from pydantic import BaseModel
from safetensors import SafetensorError
from torch import Tensor

from partition.errors import DataError
from partition.manifest import Features, Vocabulary

VERSION = 1


class Standing(BaseModel):
    """How far a run has come."""

    step: int = 0
    best_step: int = 0
    best_score: tuple[float, float] | None = None
    """The validation metric and, to break ties, the negated validation loss."""
    stale_epochs: int = 0


class Meta(BaseModel):
    version: int = VERSION
    settings: dict[str, Any]
    """The keys that decide the weights, with the layer's slots spelled out."""
    store: str
    """The fingerprint of the store that it was trained on."""
    features: dict[str, Features]
    """By node type."""
    relations: dict[str, Features | None]
    """In the order of their weights, each with its features if the model reads them."""
    classes: Vocabulary
    standing: Standing = Standing()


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
            if raw["version"] != VERSION:
                raise DataError(f"{source} has format version {raw['version']}; this release reads version {VERSION}")
            checkpoint = cls(Meta.model_validate(raw), {})
        except (SafetensorError, KeyError, ValueError) as error:
            raise DataError(f"{source} is truncated or damaged ({str(error).splitlines()[0]})") from error
        for key, tensor in tensors.items():
            group, _, name = key.partition("/")
            checkpoint.groups.setdefault(group, {})[name] = tensor
        return checkpoint
