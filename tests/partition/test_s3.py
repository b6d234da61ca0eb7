"""A mock S3 server on loopback, reached as users reach theirs: through the environment."""

import json
import socket

import pytest

from tests.graphs import fingerprint
from tests.jobs import S3_KEYS, ugnn


@pytest.mark.slow
def test_tables_in_s3_become_a_store_in_s3(s3, tables, store, tmp_path):
    s3.upload_file(str(tables / "nodes.parquet"), "graphs", "in/nodes.parquet")
    s3.upload_file(str(tables / "edges.parquet"), "graphs", "in/edges/part-0")
    s3.put_object(Bucket="graphs", Key="in/edges/_SUCCESS")
    ugnn("partition", "data.dir=s3://graphs/in", "store=s3://graphs/out", "partition.parts=5")
    named = ["data.nodes.node.path=s3://graphs/in/nodes.parquet", "data.edges.edge.path=s3://graphs/in/e*/part-*"]
    ugnn("partition", *named, "store=s3://graphs/out", "partition.parts=4", "overwrite=true")
    summary = json.loads(ugnn("inspect", "store=s3://graphs/out", "verify=true", "format=json").stdout)
    assert summary["fingerprint"] == fingerprint(store) and summary["verified"]
    keys = [entry["Key"] for entry in s3.list_objects_v2(Bucket="graphs", Prefix="out/")["Contents"]]
    assert len(keys) == 1 + 4 * 4 and not list((tmp_path / "cache" / "ugnn").iterdir())

    name = next(key for key in keys if "part-00002/edges" in key)
    content = bytearray(s3.get_object(Bucket="graphs", Key=name)["Body"].read())
    content[len(content) // 2] ^= 1
    s3.put_object(Bucket="graphs", Key=name, Body=bytes(content))
    assert (
        f"{name} is damaged: its checksum" in ugnn("inspect", "store=s3://graphs/out", "verify=true", ok=False).stderr
    )
    error = ugnn("partition", "data.dir=s3://graphs/in", "store=s3://absent/out", ok=False).stderr.splitlines()[-1]
    assert error.startswith("error: ") and "s3://absent/out" in error
    assert [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]] == ["graphs"]


def test_an_unreachable_server_is_one_message():
    with socket.socket() as closed:  # Bound, so that the port is ours, but not listening.
        closed.bind(("127.0.0.1", 0))
        env = S3_KEYS | {
            "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "AWS_MAX_ATTEMPTS": "1",
        }
        result = ugnn("inspect", "store=s3://graphs/out", ok=False, **env)
    assert result.stderr.startswith("error: cannot open s3://graphs/out") and len(result.stderr.splitlines()) == 1
