"""`ugnn partition` under torchrun."""

import json

import pytest

from tests.graphs import fingerprint, snapshot, write
from tests.jobs import ROOT, UGNN, finish, start, start_ranks, torchrun
from tests.namespaces import two_hosts
from tests.partition.test_shared_build import holds_only_the_store

pytestmark = pytest.mark.slow


def test_three_ranks_build_the_store_of_one_and_only_the_first_prints(tables, store, tmp_path):
    keys = [f"data.dir={tables}", f"store={tmp_path}", "partition.parts=4", "verify=true", "format=json"]
    result = torchrun(3, "--no-python", *UGNN, "partition", *keys)
    assert json.loads(result.stdout)["fingerprint"] == fingerprint(store)
    assert result.stderr.count("Stage 'edges' took") == 1 and holds_only_the_store(tmp_path)


def test_two_ranks_publish_one_store_in_s3(s3, tables, store, tmp_path):
    keys = [f"data.dir={tables}", "store=s3://graphs/out", "partition.parts=4", "verify=true", "format=json"]
    first, _ = finish(*start_ranks(2, [*UGNN, "partition", *keys]))
    assert json.loads(first.stdout)["fingerprint"] == fingerprint(store)
    assert s3.list_objects_v2(Bucket="graphs")["KeyCount"] == 1 + 4 * 4 and not snapshot(tmp_path / "cache" / "ugnn")


def test_a_mistake_in_the_last_ranks_rows_is_one_message(tmp_path):
    ids = list(range(100))
    tables = write(tmp_path / "tables", nodes={"id": ids}, edges={"src": ids, "dst": [*ids[1:], 777]})
    command = [*UGNN, "partition", f"data.dir={tables}", f"store={tmp_path / 'store'}"]
    first, second = finish(*start_ranks(2, command), ok=False)
    assert first.stderr.splitlines()[-1].startswith("error: 1 of the 100 'edge' edges names an unknown node: 777")
    assert "Traceback" not in first.stderr and not second.stderr and not (tmp_path / "store").exists()


def test_two_hosts_with_their_own_scratch_build_it_through_the_script(tables, store, tmp_path):
    keys = [f"data.dir={tables}", f"store={tmp_path / 'store'}", "partition.parts=4"]
    scratch_folders = [tmp_path / "first", tmp_path / "second"]
    with two_hosts() as hosts:
        agents = []
        for host, scratch in zip(hosts, scratch_folders, strict=True):
            scratch.mkdir()
            script = ["env", "-u", "GLOO_SOCKET_IFNAME", "-u", "PET_LOCAL_ADDR", ROOT / "launch" / "nodes.sh"]
            command = host.running(*script, "partition", *keys, f"partition.scratch={scratch}")
            agents.append(start(command, RENDEZVOUS=hosts[0].address, NODES="2", RESTARTS="0"))
        finish(*agents)
    assert fingerprint(tmp_path / "store") == fingerprint(store) and holds_only_the_store(tmp_path / "store")
    assert not any(map(snapshot, scratch_folders))
