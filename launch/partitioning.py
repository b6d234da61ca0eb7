"""The jobs that build a store and that describe one, with their progress bars."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import psutil

from launch import console
from launch.config import Config
from partition.build import build_store
from partition.errors import DataError
from partition.external.team import Team, TeamError
from partition.store.reader import Store
from partition.store.summary import summarize
from sampling.distributed.ranks import JobError, Ranks


def partition(config: Config, ranks: Ranks | None = None) -> dict[str, Any]:
    """Builds the store, and returns its summary. With `ranks` it is a collective, and they share the work."""
    if ranks is None:
        return _build(config, Team())
    ranks.set_timeout(config.timeout)
    team = Team(ranks.main, ranks.hosts)
    try:
        with team.fail_together(), _scheduled_as_batch() if team.size > 1 else nullcontext():
            return _build(config, team)
    except (DataError, OSError) as error:
        if team.size == 1 or isinstance(error, TeamError):
            raise JobError(str(error)) from error
        raise


@contextmanager
def _scheduled_as_batch() -> Iterator[None]:
    """Inside, a thread that wakes does not take the core from one that is running. Only Linux has this.

    When all cores are busy, gloo's network thread would otherwise stop the thread whose lock it wants, and then spin.
    That triples the processor time of a small collective.
    """
    if not hasattr(os, "SCHED_BATCH") or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    _set_scheduler(os.SCHED_BATCH)
    try:
        yield
    finally:
        _set_scheduler(os.SCHED_OTHER)


def _set_scheduler(policy: int) -> None:
    for thread in psutil.Process().threads():
        with suppress(OSError):  # The thread has ended, or a sandbox forbids the call.
            os.sched_setscheduler(thread.id, policy, os.sched_param(0))


def _build(config: Config, team: Team) -> dict[str, Any]:
    with console.progress() as bars, console.abridge_log("partition"):
        store = build_store(
            config.data,
            config.partition,
            config.path("store"),
            seed=config.seed,
            overwrite=config.overwrite,
            threads=config.threads,
            watch=partial(console.watched, bars),
            team=team,
        )
    if config.verify:
        _verify(store, slice(team.rank, None, team.size))
    return team.gather_json(summarize(store) if team.rank == 0 else None)[0]


def inspect(config: Config) -> dict[str, Any]:
    """Returns the store's summary. With `verify=true` it first reads every file."""
    store = Store(config.path("store"))
    if config.verify:
        _verify(store)
    return summarize(store) | {"verified": bool(config.verify)}


def _verify(store: Store, share: slice = slice(None)) -> None:
    with console.progress() as bars, console.watched(bars, "verifying") as tell:
        store.verify(tell, share)
