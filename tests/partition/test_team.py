"""The collectives of a build."""

import numpy as np
import pytest

from partition.errors import DataError
from partition.external import team as team_module
from partition.external.team import TeamError
from tests.teams import run_team


@pytest.mark.parametrize("size", [1, 2, 3])
def test_collectives_in_many_small_rounds(size, monkeypatch):
    monkeypatch.setattr(team_module, "_ROUND_BYTES", 64)
    rows = [np.arange(40 * rank).reshape(-1, 2) + 100 * rank for rank in range(size)]
    terms = np.random.default_rng(0).integers(99, size=(size, 7, 5))

    def check(team):
        assert (team.concatenate(rows[team.rank]) == np.concatenate(rows)).all()
        assert (team.reduce(np.maximum, terms[team.rank]) == terms.max(0)).all()
        assert team.reduce(np.add, team.rank) == team.sum(team.rank) == sum(range(size))
        assert team.find_bounds(team.rank) == [0, 0, 1, 3][: size + 1]
        assert list(team.in_step(range(team.rank))) == [*range(team.rank), *[None] * (size - 1 - team.rank)]
        received, counts = team.exchange(np.full(sum(range(size)), team.rank), np.arange(size))
        assert received.tolist() == np.repeat(range(size), team.rank).tolist() and set(counts) == {team.rank}

    run_team(size, check)


@pytest.mark.parametrize("collectives_before", [0, 1, 3])
def test_one_ranks_error_ends_all_with_its_message(collectives_before):
    def fail(team):
        with pytest.raises(TeamError) as caught, team.fail_together(), team.fail_together():
            for done in range(4):
                if team.rank and done == collectives_before:
                    raise DataError(f"rank {team.rank} cannot")
                if done < 3:
                    team.gather(np.arange(5))
        return str(caught.value), team.sum(1)

    assert run_team(3, fail) == [("rank 1 cannot", 3)] * 3
