"""A run's folder. Only rank 0 touches it, so hosts need not share it."""

import json
import os
from typing import Any

import yaml

from launch.checkpoint import Checkpoint
from launch.config import Config
from launch.console import flatten
from launch.errors import ConfigError
from launch.settings import read_file
from partition.generate import GraphShape
from partition.location import Location
from sampling.ranks import Ranks

CONFIG, METRICS = "config.yaml", "metrics.json"
HISTORY, VALIDATION = "history.jsonl", "validation.jsonl"
LAST, BEST = "last.safetensors", "best.safetensors"


class RunFolder:
    """Methods that read are collective: every rank gets what rank 0 finds."""

    def __init__(self, url: str, ranks: Ranks) -> None:
        self.ranks = ranks
        with ranks.together():
            self.root = Location.of(url)

    def read_checkpoint(self, name: str) -> tuple[Checkpoint, bytes] | None:
        file, content = self.root / name, b""
        with self.ranks.together():
            if self.ranks.rank == 0 and file.exists():
                content = file.read()
                Checkpoint.decode(content, str(file))
        content = self.ranks.main.broadcast(content)
        return (Checkpoint.decode(content, str(file)), content) if content else None

    def read_config(self) -> Config | None:
        settings = None
        with self.ranks.together():
            if self.ranks.rank == 0 and (self.root / CONFIG).exists():
                settings = Config.of(read_file(self.root / CONFIG)).model_dump(mode="json", exclude_unset=True)
        settings = self.ranks.main.gather_json(settings)[0]
        return None if settings is None else Config.of(settings)

    def check_unused(self) -> None:
        for name in (CONFIG, METRICS, HISTORY, VALIDATION, BEST):
            if (self.root / name).exists():
                raise ConfigError(f"{self.root} holds {name} but no {LAST} to resume from; choose another `run`")

    def write_config(self, config: Config) -> None:
        # Saved, overwrite=true would go on replacing outputs that no one has asked to replace.
        settings = config.model_dump(mode="json", exclude={"overwrite", "format", "out", *GraphShape.model_fields})
        (self.root / CONFIG).write(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode())


def differences(recorded: dict[str, Any], given: dict[str, Any]) -> str:
    """The keys of `given` that contradict `recorded`, for a message."""
    there = dict(flatten(recorded))
    found = [(key, there.get(key), value) for key, value in flatten(given) if there.get(key) != value]
    if any(key == "model.name" for key, _, _ in found):
        found = [entry for entry in found if not entry[0].startswith("model.layer.")]
    return "; ".join(f"{key} is {json.dumps(old)} there and {json.dumps(new)} here" for key, old, new in found)


class StepLog:
    """A file of JSON lines, one for a step at most. Opening it drops those that a resumed run will write again."""

    def __init__(self, file: Location, through_step: int) -> None:
        self.file = file
        lines = file.read().split(b"\n")[:-1] if file.exists() else []  # A kill can tear the last line.
        file.write(b"".join(line + b"\n" for line in lines if _step_of(line) <= through_step))
        self._waiting: list[bytes] = []

    def add(self, record: dict[str, Any]) -> None:
        self._waiting.append(json.dumps(record).encode() + b"\n")
        if self.file.is_local:  # An object store rewrites the file to append, so there it waits for a checkpoint.
            self.flush(durably=False)

    def flush(self, durably: bool = True) -> None:
        with self.file.open("ab") as stream:
            stream.write(b"".join(self._waiting))
            if durably and self.file.is_local:
                stream.flush()
                os.fsync(stream.fileno())
        self._waiting.clear()


def _step_of(line: bytes) -> float:
    try:
        return json.loads(line)["step"]
    except (ValueError, KeyError, TypeError):
        return float("inf")
