"""What is known so far about one table of a folder."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from partition.ingest.sources import Source

Role = Literal["nodes", "edges", "graphs"]
LABEL_WORDS = {"label", "labels", "target", "targets", "class", "classes", "y"}


@dataclass
class Guess:
    """The keys that are proposed for one table, and notes on them for the user."""

    role: Role
    name: str
    keys: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    description: str = ""
    """A line on the file, its size and its columns."""
    laid_out: bool = False
    """`data.dir` knows it by its name."""
    labelled: bool = False
    """It has labels, or may have."""
    source: Source | None = None
    """The table under the keys so far. None once nothing more can be guessed."""

    def set(self, **keys: Any) -> None:
        self.keys |= keys
        if self.source:
            config = type(self.source.config).model_validate(self.source.config.model_dump() | keys)
            self.source = replace(self.source, config=config)

    def ask(self, note: str, *keys: str) -> None:
        """Leaves these keys for the user to set, and guesses no more."""
        self.keys |= dict.fromkeys(keys)
        self.notes.append(note)
        self.source = None
        self.labelled = self.role != "edges"
