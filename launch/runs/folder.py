"""A run's folder. Hosts need not share it: rank 0 reads and writes for the ranks that cannot reach it."""

import json
from collections.abc import Callable
from typing import Any

import yaml

from launch.config import Config
from launch.config.credentials import hide_credentials
from launch.config.settings import read_file
from launch.console import flatten
from launch.errors import ConfigError
from launch.runs.checkpoint import Checkpoint
from partition.files.folders import refuse_foreign_files
from partition.files.location import Location
from partition.generate import GraphShape
from sampling.distributed.ranks import JobError, Ranks

CONFIG = "config.yaml"
METRICS = "metrics.json"
HISTORY = "history.jsonl"
VALIDATION = "validation.jsonl"
BOARD = "tensorboard"
LAST = "last.safetensors"
BEST = "best.safetensors"
LEARNABLE = "learnable"
PREDICTIONS = "predictions"


class RunFolder:
    """The files of one run.

    The methods that read are collective: every rank must call them, and every rank gets what rank 0 finds.
    """

    def __init__(self, url: str, ranks: Ranks) -> None:
        self.ranks = ranks
        with ranks.fail_together():
            self.root = Location.of(url)

    def on_first_rank(self, action: Callable[[], Any]) -> Any:
        """Calls `action` on rank 0, whose error all ranks then raise. Every rank must call it; the others get None."""
        result = None
        with self.ranks.fail_together():
            if self.ranks.rank == 0:
                result = action()
        return result

    def read(self, name: str) -> bytes:
        return self.ranks.main.broadcast(self.on_first_rank((self.root / name).read) or b"")

    def read_checkpoint(self, name: str) -> tuple[Checkpoint, bytes] | None:
        """Returns a checkpoint and its bytes, or None if the run has none of this name."""
        with self.ranks.fail_together():
            visible = self.ranks.local_rank == 0 and (self.root / name).exists()
        visible_by_rank = self.ranks.main.gather_json(visible)
        if not any(visible_by_rank):
            return None
        if not visible_by_rank[0]:  # After a restart, rank 0 may be on another host, and would begin the run anew.
            raise JobError(
                f"{self.root / name} is on the host of rank {visible_by_rank.index(True)}, and not on that of rank 0; "
                "copy the run there, or put `run` on a shared disk or at a URL"
            )
        content = self.read(name)
        with self.ranks.fail_together():
            checkpoint = Checkpoint.decode(content, str(self.root / name))
        return checkpoint, content

    def read_config(self) -> Config | None:
        """Returns the config that the run saved, or None if it has not begun."""
        settings = None
        with self.ranks.fail_together():
            if self.ranks.rank == 0 and (self.root / CONFIG).exists():
                settings = Config.of(read_file(self.root / CONFIG)).model_dump(mode="json", exclude_unset=True)
        settings = self.ranks.main.gather_json(settings)[0]
        return None if settings is None else Config.of(settings)

    def check_unused(self) -> None:
        """Refuses a folder in which a new run would overwrite something. Only rank 0 calls it."""
        for name in (CONFIG, METRICS, HISTORY, VALIDATION, BEST):
            if (self.root / name).exists():
                raise ConfigError(f"{self.root} holds {name} but no {LAST} to resume from; choose another `run`")
        refuse_foreign_files(self.root, "run", {LEARNABLE, "search"})

    def write_config(self, config: Config) -> None:
        """Saves the config without its credentials. Only rank 0 calls it."""
        # Saved, overwrite=true would go on replacing outputs that no one has asked to replace.
        left_out = {"overwrite", "verify", "format", "out", "example"}
        left_out |= {"models", "explain", "profile", "diagnose", "designs", "search"}
        settings = hide_credentials(config.model_dump(mode="json", exclude={*left_out, *GraphShape.model_fields}))
        (self.root / CONFIG).write(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode())


def describe_differences(recorded: dict[str, Any], current: dict[str, Any], exactly: bool = True) -> str:
    """Says, for a message, where `current` contradicts `recorded`. Returns "" if they agree.

    If they must agree `exactly`, a key that `current` leaves out counts as null.
    """
    old = dict(flatten(recorded))
    new = dict.fromkeys(old) if exactly else {}
    new |= flatten(current)
    changed = [key for key, value in new.items() if old.get(key) != value]
    if "model.name" in changed:  # The slots then differ as a matter of course.
        changed = [key for key in changed if not key.startswith("model.layer.")]
    return "; ".join(f"{key} is {json.dumps(old.get(key))} there and {json.dumps(new[key])} here" for key in changed)
