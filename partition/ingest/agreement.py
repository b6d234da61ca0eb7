"""How the ranks that share the reading come to say what one rank would, and check that they read the same tables."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from partition.errors import DataError
from partition.external.team import Team
from partition.external.workspace import digest
from partition.files.location import Location

_Item = TypeVar("_Item")
_SAMPLES = 16
_SAMPLE_BYTES = 1 << 12


def find_first(team: Team, value: Any) -> Any:
    """Returns the value of the lowest rank whose value is not None. That rank has the earliest rows."""
    return next((other for other in team.gather_json(value) if other is not None), None)


def find_last(team: Team, value: Any) -> Any:
    """Returns the value of the highest rank whose value is not empty, or this rank's if all are."""
    return next(filter(None, reversed(team.gather_json(value))), value)


def read_in_step(team: Team, batches: Iterable[_Item]) -> Iterator[_Item | None]:
    """Is `Team.in_step` for batches that may be refused.

    A refusal waits until every rank is through, since a rank with earlier rows may yet meet one of its own.
    """
    refusals = []

    def read_until_refused() -> Iterator[_Item]:
        try:
            yield from batches
        except DataError as error:
            refusals.append(error)

    yield from team.in_step(read_until_refused())
    if refusals:
        raise refusals[0]


def require_same(team: Team, key: str, stamps: dict[str, Any]) -> None:
    """Refuses ranks that found different things for the config's `key`. `stamps` identifies each by its name."""
    if len(set(team.gather_json(digest([key, stamps])))) == 1:
        return
    found = team.gather_json([key, stamps])
    rank = next(rank for rank, other in enumerate(found) if other != found[0])
    (first_key, first), (other_key, other) = found[0], found[rank]
    if first_key != other_key:
        difference = f"rank 0 has {first_key} where rank {rank} has {other_key}"
    else:
        name = next(name for name in first | other if first.get(name) != other.get(name))
        if name in first and name in other:
            difference = f"in {first_key}, {name} differs between ranks 0 and {rank}"
        else:
            has, lacks = (0, rank) if name in first else (rank, 0)
            difference = f"in {first_key}, rank {has} has {name} and rank {lacks} does not"
    raise DataError(f"the hosts' copies of the tables differ: {difference}; give every host the same files, or one URL")


def require_same_files(team: Team, key: str, files: list[Location], root: Location) -> None:
    """Refuses ranks whose files differ. They go by their paths below `root`, which may differ from host to host."""
    if team.size > 1:
        above = root.parent.path.partition("*")[0].rpartition("/")[0] if "*" in root.parent.path else root.parent.path
        require_same(team, key, {file.path.removeprefix(above).lstrip("/"): _stamp_file(file) for file in files})


@contextmanager
def comparing_absence(team: Team, key: str) -> Iterator[None]:
    """Surrounds the search for some files. Where only some ranks find none, the error says so."""
    try:
        yield
    except DataError:
        if team.size > 1:
            require_same(team, key, {})
        raise


def _stamp_file(file: Location) -> list[int]:
    """Returns the size and, since a local file may be a copy, a checksum of samples from its start to its end."""
    size = file.size()
    checksum = 0
    if file.is_local:
        with open(file.path, "rb", buffering=0) as stream:
            for sample in range(_SAMPLES):
                stream.seek(max(size - _SAMPLE_BYTES, 0) * sample // (_SAMPLES - 1))
                checksum = zlib.crc32(stream.read(_SAMPLE_BYTES), checksum)
    return [size, checksum]
