"""Whenever its ranks are killed, a build goes on to the store that an undisturbed one gives."""

import json
import signal
import sys

import pytest

from partition.store.reader import Store
from tests.graphs import Stored, fingerprint, snapshot
from tests.jobs import finish, start
from tests.partition.kills import STAGES

SEEDS = [pytest.param(0, marks=pytest.mark.slow), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(1, 6))]


@pytest.mark.parametrize("seed", SEEDS)
def test_kills_in_every_stage_end_in_a_whole_and_equal_store(tmp_path, seed):
    (result,) = finish(start([sys.executable, "-m", "tests.partition.kills", tmp_path, seed]))
    trials = json.loads(result.stdout)
    assert [trial["stage"] for trial in trials] == list(STAGES) and "Traceback" not in result.stderr, result.stderr
    edges = Stored(tmp_path / "alone").edges("weight")
    for trial in trials:
        assert -signal.SIGKILL in trial["codes"][0], trial
        root = tmp_path / trial["stage"]
        store = Store(root)
        store.verify()
        assert store.manifest.fingerprint == fingerprint(tmp_path / "alone") and Stored(root).edges("weight") == edges
        files = {name for name in snapshot(root) if (root / name).is_file()}
        assert files == {*store.manifest.files, "_manifest.json"}, trial
