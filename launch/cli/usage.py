"""The help of the `ugnn` command. It reads keys.json, which `make docs` writes, and so need not import torch."""

import json
import shutil
import textwrap
from importlib.resources import files
from typing import NamedTuple


class Key(NamedTuple):
    """A dotted key of the config, as the help shows it."""

    name: str
    default: str
    """The default, as a user would type it."""
    description: str

    def is_in(self, sections: str) -> bool:
        """Whether it is one of these space-separated keys, or lies in one of these sections."""
        return any(f"{self.name}.".startswith(f"{section}.") for section in sections.split())


class Command(NamedTuple):
    """What the help says of a command."""

    summary: str
    example: str
    reads: str
    """The keys and whole sections that it reads, separated by spaces."""
    on_ranks: bool = False
    """Whether it can run under torchrun."""


_MACHINE = "plugins backend device threads"
_TRAINING = f"store run seed model learnable sampler task tasks train infer.memory verify {_MACHINE}"
COMMANDS = {
    "init": Command(
        "write a starter config for your tables", "data.dir=DIR", "data.dir data.url example out overwrite format"
    ),
    "generate": Command(
        "write a synthetic graph as tables",
        "out=DIR nodes=N edges=M",
        "out nodes edges features classes seed overwrite format",
    ),
    "partition": Command(
        "build a store from tables",
        "data.dir=DIR store=DIR",
        "store data partition seed threads timeout verify overwrite format",
        True,
    ),
    "inspect": Command("describe a store, and check it", "store=DIR verify=true", "store verify format"),
    "train": Command("train a model, or resume a run", "store=DIR run=DIR", f"{_TRAINING} timeout format", True),
    "infer": Command(
        "write embeddings and predictions",
        "run=DIR",
        f"run store infer {_MACHINE} timeout verify overwrite format",
        True,
    ),
    "serve": Command(
        "serve those over HTTP",
        "run=DIR serve.port=8000",
        "run store infer.output infer.task infer.memory task.labels serve threads verify",
    ),
    "export": Command(
        "write a trained model as ONNX",
        "run=DIR out=model.onnx",
        "run out store infer.task sampler.temporal plugins overwrite format",
    ),
    "models": Command("list the architectures", "models.family=spectral store=DIR", "models store format"),
    "explain": Command(
        "a prediction's causes, or a model",
        "run=DIR explain.ids=[7]",
        "explain store run infer.task infer.held_out infer.memory seed model learnable.width sampler task "
        "train.batch_size plugins verify overwrite format",
    ),
    "profile": Command(
        "degrees, homophily, spectral gap",
        "store=DIR",
        "store profile task.node_type task.split task.fold verify format",
    ),
    "diagnose": Command("a report on a trained run", "run=DIR", "run store diagnose verify overwrite format"),
    "designs": Command(
        "count and sample possible layers",
        "designs.hops=1 designs.sample=5",
        "designs store seed model.hidden model.heads plugins format",
    ),
    "search": Command("find a model for a store", "store=DIR run=DIR", f"search {_TRAINING} format"),
    "doctor": Command("check this machine or cluster", "", "backend device threads timeout format", True),
}


def described_keys() -> list[Key]:
    """Returns every key of the config, with its default and its help."""
    return [Key(*key) for key in json.loads((files("launch.cli") / "keys.json").read_bytes())]


def overview() -> str:
    """Returns the text of `ugnn --help`."""
    rows = [f"  {name:<11}{command.summary:<41}{command.example}".rstrip() for name, command in COMMANDS.items()]
    return "\n".join(
        [
            "usage: ugnn COMMAND [config=FILE] [key=value ...]\n",
            *rows,
            "\n`ugnn COMMAND --help` lists a command's keys and their defaults.",
            "On many ranks: torchrun --nproc-per-node=N --no-python ugnn train ..., and infer and doctor likewise.",
        ]
    )


def help_for(name: str) -> str:
    """Returns the text of `ugnn NAME --help`: the usage, an example, and each key that the command reads."""
    command = COMMANDS[name]
    width = min(shutil.get_terminal_size().columns, 120)
    keys = described_keys()
    lines = [f"usage: ugnn {name} [config=FILE] [key=value ...]"]
    if command.on_ranks:
        lines.append(f"   or: torchrun --nproc-per-node=N --no-python ugnn {name} ...")
    lines += [f"\n{command.summary[0].upper()}{command.summary[1:]}: ugnn {name} {command.example}".rstrip(), ""]
    for key in (key for section in command.reads.split() for key in keys if key.is_in(section)):
        lines.append(f"  {key.name}={key.default}")
        lines += textwrap.wrap(key.description, width, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)
