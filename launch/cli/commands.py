"""Runs each command, and turns a user's mistake into one message and a non-zero exit."""

import os
import pkgutil
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from launch import console
from launch.cli.usage import COMMANDS
from launch.config import Config
from launch.config.settings import read_arguments
from launch.errors import ConfigError
from launch.memory import explain_out_of_memory
from launch.tools import TOOLS, tool
from partition.generate import generate
from partition.store.summary import abridge_summary
from sampling.distributed.ranks import USER_ERRORS, JobError, Ranks

_JOBS = {
    "init": "launch.cli.starter:init",
    "partition": "launch.partitioning:partition",
    "inspect": "launch.partitioning:inspect",
    "train": "launch.training.job:train",
    "infer": "launch.inference.job:infer",
    "doctor": "launch.doctor.job:doctor",
    "models": "launch.analysis.models:list_models",
}


def import_job(command: str) -> Callable[..., Any]:
    """Returns the function that does a command's work. No command imports those of the others."""
    if command in TOOLS:
        return partial(tool, command)
    if command in _JOBS:
        return pkgutil.resolve_name(_JOBS[command])
    return {"generate": _generate, "serve": _serve}[command]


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


def _report(command: str, config: Config, result: Any) -> None:
    if command in ("partition", "inspect") and config.format != "json":
        result = abridge_summary(result)
    if result is not None:
        console.report(result, config.format)


def run_alone(command: str, arguments: list[str]) -> None:
    """Runs a command that takes one process, and prints its result."""
    console.start_logging(True)
    try:
        config = Config.of(read_arguments(arguments))
        _refuse_idle_verify(command, config, arguments)
        result = import_job(command)(config)
        _report(command, config, result)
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
    os._exit(0 if import_job("doctor")(config) else 1)


def run_on_ranks(command: str, arguments: list[str]) -> None:
    """Runs a command as one rank of a job. Rank 0 prints the result."""
    if command == "doctor":
        _run_doctor(arguments)
    ranks = Ranks()
    console.start_logging(ranks.rank == 0)
    try:
        with ranks.fail_together():
            config = Config.of(read_arguments(arguments))
        result = import_job(command)(config, ranks)
        if ranks.rank == 0:
            _report(command, config, result)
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
