"""The jobs that build a store and that describe one, with their progress bars."""

from functools import partial
from typing import Any

from launch import console
from launch.config import Config
from partition.build import build_store
from partition.store.reader import Store
from partition.store.summary import summarize


def partition(config: Config) -> dict[str, Any]:
    """Builds the store, and returns its summary."""
    with console.progress() as bars, console.abridge_log("partition"):
        store = build_store(
            config.data,
            config.partition,
            config.path("store"),
            seed=config.seed,
            overwrite=config.overwrite,
            threads=config.threads,
            watch=partial(console.watched, bars),
        )
    if config.verify:
        _verify(store)
    return summarize(store)


def inspect(config: Config) -> dict[str, Any]:
    """Returns the store's summary. With `verify=true` it first reads every file."""
    store = Store(config.path("store"))
    if config.verify:
        _verify(store)
    return summarize(store) | {"verified": bool(config.verify)}


def _verify(store: Store) -> None:
    with console.progress() as bars, console.watched(bars, "verifying") as tell:
        store.verify(tell)
