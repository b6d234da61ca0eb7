"""The `ugnn` command."""

import importlib
import os
import sys
from importlib.metadata import version

USAGE = """\
usage: ugnn COMMAND [config=FILE] [key=value ...]

  generate    write a synthetic graph as tables    out=DIR nodes=N edges=M features=D classes=C seed=S
  partition   build a store from tables            data.dir=DIR store=DIR partition.parts=8
  inspect     describe a store, and check it       store=DIR verify=true
  train       train a model, or resume a run       store=DIR run=DIR model.name=sage
  infer       write embeddings and predictions     run=DIR
  serve       serve those over HTTP                run=DIR serve.port=8000
  models      list the architectures
  explain     a model's slots, reach and cost      model.name=gat explain.against=gcn
  profile     degrees, homophily, spectral gap     store=DIR
  diagnose    a report on a trained run            run=DIR
  designs     count and sample possible layers     designs.hops=1 designs.sample=5
  search      find a model for a store             store=DIR run=DIR search.minutes=10

On many ranks: torchrun --nproc-per-node=N launch/train.py ..., and launch/infer.py likewise.
format=json prints a report as JSON. overwrite=true replaces a store or an output. docs/config.md has every key.
"""
_ALONE = ("generate", "partition", "inspect", "serve", "models", "explain", "profile", "diagnose", "designs", "search")
_ON_RANKS = ("train", "infer")


def main(argv: list[str] | None = None) -> None:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if {"-h", "--help", "help"} & {command, *arguments}:
        print(USAGE, end="")
    elif command == "--version":
        print(version("unified-gnn"))
    elif command in _ALONE or command in _ON_RANKS:
        commands = importlib.import_module("launch.commands")  # Late, since it takes seconds to import torch.
        try:
            (commands.run_alone if command in _ALONE else commands.run_on_ranks)(command, arguments)
        except KeyboardInterrupt:
            os._exit(130)
    else:
        sys.exit(f"error: unknown command {command!r}; choose from {', '.join(_ALONE + _ON_RANKS)}")
