"""Where the ranks of a build keep their scratch files, and the removal of those that killed builds have left."""

import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from partition.errors import DataError
from partition.external.team import Team
from partition.external.workspace import digest
from partition.files.location import Location, cache_folder, locate_cache_folder

_IN_CACHE = re.compile(r"ugnn-scratch-[0-9a-f]{16}(-\d+)?")
_MOST_IDLE_SECONDS = 2 * 24 * 3600


class ScratchFolders:
    """The scratch folders of a build, one for each rank. They are the same for the same store, so a command finds them.

    Hosts may share their disk, or each have its own.
    """

    def __init__(self, store: Location, parent: str | None, team: Team) -> None:
        """`parent` is the key `partition.scratch`."""
        self._team = team
        self.is_in_store = parent is None and store.is_local
        if self.is_in_store:
            self._first = Path(store.path) / ".ugnn-scratch"
        else:
            base = Location.of(cache_folder() if parent is None else parent)
            if not base.is_local:
                raise DataError(f"partition.scratch must be a folder on a local disk, not {base}")
            self._first = Path(base.path) / f"ugnn-scratch-{digest(str(store))}"
        self.own = self._first.with_name(f"{self._first.name}-{team.rank}") if team.rank else self._first

    def remove_stale(self) -> None:
        """Removes the folders of earlier runs that no rank of this one can use. Collective, before any is created."""
        have_theirs = self._team.gather_json(self.own.exists())
        if self._team.rank == self._team.local_ranks[0]:
            for folder in self._first.parent.glob(f"{self._first.name}*"):
                suffix = re.fullmatch(r"(?:-(\d+))?", folder.name.removeprefix(self._first.name))
                rank = suffix and int(suffix[1] or 0)
                if rank is not None and not (rank < len(have_theirs) and have_theirs[rank]):
                    _remove_unless_locked(folder)
            _remove_abandoned(locate_cache_folder(), self._first.name)
        self._team.barrier()

    def remove_all(self) -> None:
        """Removes, after a build has succeeded, what ranks that are now on other hosts have left on this one."""
        self._team.barrier()
        self.remove_stale()


def _remove_abandoned(cache: Path, own_name: str) -> None:
    """Removes the folders of other stores' builds that nothing has written to for days."""
    for folder in cache.glob("ugnn-scratch-*"):
        if _IN_CACHE.fullmatch(folder.name) and not folder.name.startswith(own_name):
            with suppress(OSError):  # Another host that shares the cache may be removing it too.
                last_write = max(path.stat().st_mtime for path in [folder, *folder.rglob("*")])
                if time.time() - last_write > _MOST_IDLE_SECONDS:
                    _remove_unless_locked(folder)


def _remove_unless_locked(folder: Path) -> None:
    with suppress(DataError, OSError), Location.of(folder).locked(create=False):
        for done in folder.glob("*/done.json"):  # First, or a kill could leave a finished stage with files gone.
            done.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
