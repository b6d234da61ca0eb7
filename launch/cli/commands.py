"""Runs each command, and turns a user's mistake into one message and a non-zero exit."""

import os
import sys
import traceback
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from launch import console
from launch.analysis.models import list_models
from launch.cli.starter import init
from launch.cli.usage import COMMANDS
from launch.config import Config
from launch.config.settings import read_arguments
from launch.doctor.job import doctor
from launch.errors import ConfigError
from launch.inference.job import infer
from launch.memory import explain_out_of_memory
from launch.partitioning import inspect, partition
from launch.tools import TOOLS, tool
from launch.training.job import train
from partition.generate import generate
from partition.store.summary import abridge_summary
from sampling.distributed.ranks import USER_ERRORS, JobError, Ranks


def _generate(config: Config) -> dict[str, Any]:
    return {"out": config.path("out"), **generate(config.shape, config.path("out"), config.seed, config.overwrite)}


def _refuse_idle_verify(command: str, config: Config, arguments: list[str]) -> None:
    """Refuses the argument `verify=true` where there is nothing to check. In a file, it is for the other stages."""
    reads_data = "verify" in COMMANDS[command].reads.split() and (config.store or config.run or command != "explain")
    if config.verify and not reads_data and any(argument.startswith("verify=") for argument in arguments):
        raise ConfigError(f"this `ugnn {command}` reads no store's parts to verify; `ugnn inspect verify=true` does")


def _serve(config: Config) -> None:
    try:
        from launch.serving.server import serve
    except ModuleNotFoundError as error:
        raise ConfigError(f"serving needs {error.name}: pip install 'unified-gnn[serve]'") from error
    serve(config)


def run_alone(command: str, arguments: list[str]) -> None:
    """Runs a command that takes one process, and prints its result."""
    commands: dict[str, Any] = {
        "init": init,
        "generate": _generate,
        "partition": partition,
        "inspect": inspect,
        "serve": _serve,
        "models": list_models,
        **{name: partial(tool, name) for name in TOOLS},
    }
    console.start_logging(True)
    try:
        config = Config.of(read_arguments(arguments))
        _refuse_idle_verify(command, config, arguments)
        result = commands[command](config)
        if command in ("partition", "inspect") and config.format != "json":
            result = abridge_summary(result)
        if result is not None:
            console.report(result, config.format)
    except Exception as error:
        out_of_memory = explain_out_of_memory(error, command)
        if not (out_of_memory or isinstance(error, (*USER_ERRORS, JobError))):
            raise
        console.show_error(out_of_memory or error)
        sys.exit(1)


def _run_doctor(arguments: list[str]) -> NoReturn:
    """The doctor joins the job by itself, since that is the first thing that may fail."""
    try:
        config = Config.of(read_arguments(arguments))
    except USER_ERRORS as error:
        console.show_error(error)
        sys.exit(1)
    # An orderly exit would wait for a check that hangs.
    os._exit(0 if doctor(config) else 1)


def run_on_ranks(command: str, arguments: list[str]) -> None:
    """Runs a command as one rank of a job. Rank 0 prints the result."""
    if command == "doctor":
        _run_doctor(arguments)
    ranks = Ranks()
    console.start_logging(ranks.rank == 0)
    try:
        with ranks.fail_together():
            config = Config.of(read_arguments(arguments))
        result = {"train": train, "infer": infer}[command](config, ranks)
        if ranks.rank == 0:
            console.report(result, config.format)
    except Exception as error:
        out_of_memory = explain_out_of_memory(error, command)
        if isinstance(error, JobError):
            if ranks.local_rank == 0:
                console.show_error(out_of_memory or error)
            with suppress(ConnectionError):
                ranks.main.barrier()  # For the message: torchrun stops every rank once one has failed.
        elif out_of_memory or isinstance(error, USER_ERRORS):
            console.show_error(out_of_memory or error)
        else:
            traceback.print_exc()
        # An orderly exit would wait for the loader, which may be waiting for another rank.
        sys.stderr.flush()
        os._exit(error.status if isinstance(error, JobError) else 1)
    ranks.close()
