"""A store's times are in one unit, or the build asks."""

from datetime import UTC, date, datetime

import pyarrow as pa
import pytest

from partition.errors import DataError
from tests.partition.folders import csv, from_files

JANUARY_31 = int(datetime(2020, 1, 31, tzinfo=UTC).timestamp())
DAY = 86_400


def edge_times(tmp_path, times, name="time", **data):
    rows = [(i, i + 1, f'"{time}"') for i, time in enumerate(times)]
    stored = from_files(tmp_path, {"edges.csv": csv(f"src,dst,{name}", rows)}, **data)
    return [time for _, _, time in stored.edges("time")], stored.manifest["relations"][0]["times"]


@pytest.mark.parametrize(
    ("time", "data", "seconds"),
    [
        ("2020-01-31", {}, 0),
        ("2020/01/31", {}, 0),
        ("31 Jan 2020", {}, 0),
        ("January 31, 2020", {}, 0),
        ("2020/1/31 1:30 PM", {}, 48_600),
        ("2020-01-31 02:00:00+01:00", {}, 3600),
        ("2020-01-31 01:00:00 UTC", {}, 3600),
        ("01/02/2020", {"time_format": "%d/%m/%Y"}, DAY),
        ("02/01/2020", {"time_format": "%m/%d/%Y"}, DAY),
        ("2020-01-31", {"time_format": "%m/%d/%Y"}, 0),
        ("20200131", {"time_format": "%Y%m%d"}, 0),
        (JANUARY_31 + 0.25, {"time_unit": "s"}, 0.25),
        (JANUARY_31 * 10**3, {"time_unit": "ms"}, 0),
        (JANUARY_31 * 10**9 + 999, {"time_unit": "ns"}, 0),
    ],
)
def test_dates_become_microseconds(tmp_path, time, data, seconds):
    expected = int((JANUARY_31 + seconds) * 10**6)
    assert edge_times(tmp_path, [time], **data) == ([expected], {"dated": True, "first": expected, "last": expected})


@pytest.mark.parametrize(
    ("times", "data", "message"),
    [
        (["03/04/2020"], {}, "row 1 has '03/04/2020'; the day or the month .* data.edges.edge.time_format"),
        (["2020/02/28", "2020/02/31"], {}, "row 2 has '2020/02/31'"),
        (["31/02/2020"], {"time_format": "%d/%m/%Y"}, "no date in the format"),
        ([JANUARY_31 * 1000], {"time_unit": "s"}, "no date in s; set data.edges.edge.time_unit"),
        ([JANUARY_31, JANUARY_31 * 1000], {}, "seems to mix units"),
        ([1, "NaN"], {}, "row 2 .* a time is needed"),
    ],
)
def test_unclear_times_are_asked_about(tmp_path, times, data, message):
    with pytest.raises(DataError, match=message):
        edge_times(tmp_path, times, **data)


@pytest.mark.parametrize(
    ("node_time", "keys"), [("2020-02-01", {}), ((JANUARY_31 + DAY) * 1000, {"nodes": {"node": {"time_unit": "ms"}}})]
)
def test_tables_in_different_units_are_asked_about_and_then_agree(tmp_path, node_time, keys):
    files = {"nodes.csv": f"id,time\n1,{node_time}\n", "edges.csv": f"src,dst,time\n1,1,{JANUARY_31}\n"}
    with pytest.raises(DataError, match=r"data.edges.edge.time_unit"):
        from_files(tmp_path, files)
    stored = from_files(tmp_path, files, time_unit="s", reverse=True, **keys)
    assert stored.by_id("time") == {1: (JANUARY_31 + DAY) * 10**6}
    times = {"dated": True, "first": JANUARY_31 * 10**6, "last": JANUARY_31 * 10**6}
    assert [relation["times"] for relation in stored.manifest["relations"]] == [times, times]


def test_a_unit_that_puts_one_table_in_1970_is_asked_about(tmp_path):
    files = {"nodes.csv": "id,time\n1,2020-01-31\n", "edges.csv": f"src,dst,time\n1,1,{JANUARY_31}\n"}
    with pytest.raises(DataError, match="ends early in 1970"):
        from_files(tmp_path, files, time_unit="ms")


def test_plain_numbers_stay_as_they_are(tmp_path):
    assert edge_times(tmp_path, [7, 2.5]) == ([7, 2.5], {"dated": False, "first": 2.5, "last": 7})


def test_nanoseconds_are_kept_only_where_microseconds_would_merge_two_times(tmp_path):
    apart = ["2020-01-31 01:00:00.000001999+01:00", "2020-01-31 01:00:00.000002001+01:00"]
    assert edge_times(tmp_path, apart)[0] == [JANUARY_31 * 10**6 + 1, JANUARY_31 * 10**6 + 2]
    files = {
        "nodes.parquet": {"id": [1], "time": pa.array([5000], pa.timestamp("ns"))},
        "edges.parquet": {"src": [1], "dst": [1], "time": pa.array([5001], pa.timestamp("ns"))},
    }
    stored = from_files(tmp_path / "close", files)
    assert (stored.by_id("time"), stored.edges("time")) == ({1: 5000}, [(1, 1, 5001)])
    assert stored.manifest["relations"][0]["times"] == {
        "dated": False,
        "first": 5001,
        "last": 5001,
        "nanoseconds": True,
    }


@pytest.mark.parametrize(
    ("name", "time", "stored"),
    [("day", "2020-01-31", JANUARY_31 * 10**6), ("timestamp", 5, 5), ("createdAt", JANUARY_31, JANUARY_31)],
)
def test_a_lone_column_of_times_is_the_time(tmp_path, name, time, stored):
    assert edge_times(tmp_path, [time], name)[0] == [stored]


def test_several_columns_of_times_are_asked_about_and_none_is_a_feature(tmp_path):
    nodes = {"id": [1], "born": [date(1970, 1, 2)], "joined_at": [JANUARY_31], "response_time": [0.5]}
    files = {"nodes.parquet": nodes, "edges.csv": "src,dst\n1,1\n"}
    with pytest.raises(DataError, match=r"several columns of times .born, joined_at.; set data.nodes.node.time"):
        from_files(tmp_path, files)
    stored = from_files(tmp_path, files, nodes={"node": {"time": "born"}})
    assert (stored.by_id("time"), stored.by_id("feat")) == ({1: DAY * 10**6}, {1: [0.5]})
