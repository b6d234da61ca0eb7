"""The public names are a promise, so a change to them must also be made in tests/public_api.txt."""

import ast
import importlib

from launch.api import Job
from tests.jobs import ROOT, embeddings

MODULES = ["launch.api", "launch.tools", "partition.interop", "unified"]


def public_names():
    names = [f"{module}.{name}" for module in MODULES for name in importlib.import_module(module).__all__]
    return sorted(names + [f"launch.api.Job.{name}" for name in vars(Job) if not name.startswith("_")])


def test_the_public_names_are_those_of_the_list():
    assert public_names() == (ROOT / "tests" / "public_api.txt").read_text().split()
    for module in map(importlib.import_module, MODULES):
        assert all(hasattr(module, name) for name in module.__all__)


def test_one_job_goes_from_tables_to_embeddings(tables, tmp_path, ranks):
    job = Job(
        data={"dir": str(tables)},
        store=str(tmp_path / "store"),
        run=str(tmp_path / "run"),
        ranks=ranks,
        train={"epochs": 10},
    )
    assert (job.partition()["nodes"], job.in_width, job.out_width) == (1500, 12, 4)
    found = job.train()
    assert found["test"]["accuracy"] > 2 * found["baseline"]["test"]["accuracy"]
    assert len(embeddings(job.infer()["output"])) == 1500


def test_only_one_room_imports_torch_distributed():
    """import-linter sees no further into a library than its top level."""
    importers = set()
    for file in (
        file for package in ("launch", "partition", "sampling", "unified") for file in (ROOT / package).rglob("*.py")
    ):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
                if any(name.startswith(("torch.distributed", "torch.nn.parallel")) for name in names):
                    importers.add(file.parent.relative_to(ROOT).as_posix())
    assert importers == {"sampling/distributed"}
