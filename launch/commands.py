"""Runs each command, and turns a user's mistake into one message and a non-zero exit."""

import os
import sys
import traceback
from contextlib import suppress
from functools import partial
from typing import Any

from launch import console
from launch.config import Config
from launch.errors import ConfigError
from launch.inference.job import infer
from launch.settings import read_arguments
from launch.starter import init
from launch.tools import TOOLS, tool
from launch.training.job import train
from partition.build import build_store
from partition.generate import generate
from partition.store import Store
from partition.summary import summarize
from sampling.ranks import MISTAKES, JobError, Ranks
from unified import ZOO
from unified.catalogue import describe


def _generate(config: Config) -> dict[str, Any]:
    return {"out": config.path("out"), **generate(config.shape, config.path("out"), config.seed, config.overwrite)}


def _partition(config: Config) -> dict[str, Any]:
    with console.progress() as bars:
        settings = (config.seed, config.overwrite, config.threads, partial(console.watched, bars))
        return summarize(build_store(config.data, config.partition, config.path("store"), *settings))


def _inspect(config: Config) -> dict[str, Any]:
    store = Store(config.path("store"))
    if config.verify:
        with console.progress() as bars, console.watched(bars, "verifying") as tell:
            store.verify(tell)
    return summarize(store) | {"verified": config.verify}


def _serve(config: Config) -> None:
    try:
        from launch.serving.server import serve
    except ModuleNotFoundError as error:
        raise ConfigError(f"serving needs {error.name}: pip install 'unified-gnn[serve]'") from error
    serve(config)


def _models(config: Config) -> list[dict[str, Any]]:
    shown = ("name", "family", "paper", "runs_on", "needs")
    return [found if config.format == "json" else {key: found[key] for key in shown} for found in map(describe, ZOO)]


def run_alone(command: str, arguments: list[str]) -> None:
    commands: dict[str, Any] = {
        "init": init,
        "generate": _generate,
        "partition": _partition,
        "inspect": _inspect,
        "serve": _serve,
        "models": _models,
        **{name: partial(tool, name) for name in TOOLS},
    }
    console.start_logging(True)
    try:
        config = Config.of(read_arguments(arguments))
        if (result := commands[command](config)) is not None:
            console.report(result, config.format)
    except (*MISTAKES, JobError) as error:
        console.show_error(error)
        sys.exit(1)


def run_on_ranks(command: str, arguments: list[str]) -> None:
    ranks = Ranks()
    console.start_logging(ranks.rank == 0)
    try:
        with ranks.together():
            config = Config.of(read_arguments(arguments))
        result = {"train": train, "infer": infer}[command](config, ranks)
        if ranks.rank == 0:
            console.report(result, config.format)
    except Exception as error:
        if isinstance(error, JobError):
            if ranks.local_rank == 0:
                console.show_error(error)
            with suppress(ConnectionError):
                ranks.main.barrier()  # For the message: torchrun stops every rank once one has failed.
        elif isinstance(error, MISTAKES):
            console.show_error(error)
        else:
            traceback.print_exc()
        # An orderly exit would wait for the loader, which may be waiting for another rank.
        sys.stderr.flush()
        os._exit(error.status if isinstance(error, JobError) else 1)
    ranks.close()
