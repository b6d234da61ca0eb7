"""The jobs that build a store and that describe one, with their progress bars."""

from functools import partial
from typing import Any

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
        with team.fail_together():
            return _build(config, team)
    except (DataError, OSError) as error:
        if team.size == 1 or isinstance(error, TeamError):
            raise JobError(str(error)) from error
        raise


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
