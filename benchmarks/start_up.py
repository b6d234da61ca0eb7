"""The processor time that a small job takes to start: `python -m benchmarks.start_up [FOLDER]`.

FOLDER has Cora's tables. Without it, a graph of that size is generated. Each figure is of a new process, less that of
one which only imports torch. A cold one has an empty cache of compiled kernels, and a warm one has what that left.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.measure import UGNN
from launch import console
from partition.generate import GraphShape, generate

_WARM_REPEATS = 3
_EXIT_AFTER_A_STEP = """
import os, sys
from launch.cli import main

def exit_after_a_step(event, arguments):
    if event == "open" and str(arguments[0]).endswith("history.jsonl") and arguments[1] == "a":
        os._exit(0)

sys.addaudithook(exit_after_a_step)
main()
sys.exit("no step was recorded")
"""


def measure_seconds(command: list[str], cache: Path) -> float:
    """Returns the processor time of a command, with Python's own compiled files kept as after an install."""
    env = os.environ | {"NUMBA_CACHE_DIR": str(cache), "PYTHONDONTWRITEBYTECODE": ""}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, env=env, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare(command: list[str], cache: Path, run: Path) -> dict[str, float]:
    """Runs a command cold and then warm, each time beside `import torch`."""
    beyond = []
    for _ in range(1 + _WARM_REPEATS):
        shutil.rmtree(run, ignore_errors=True)  # Or training would resume it.
        # It ends without unloading torch, which takes a while and is no part of a start.
        baseline = measure_seconds([sys.executable, "-c", "import os, torch; os._exit(0)"], cache)
        beyond.append(measure_seconds(command, cache) - baseline)
    return {"cold": beyond[0], "warm": median(beyond[1:]), "import_torch": baseline}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tables = sys.argv[1] if sys.argv[1:] else str(folder / "tables")
        if not sys.argv[1:]:
            generate(GraphShape(nodes=2708, edges=5278, features=1433, classes=7), tables)
        store = [f"store={folder / 'store'}", "overwrite=true", "device=cpu"]
        train = ["train", *store, f"run={folder / 'run'}", "train.max_steps=1"]
        commands = {
            "partition": [*UGNN, "partition", f"data.dir={tables}", *store],
            "first_step": [sys.executable, "-c", _EXIT_AFTER_A_STEP, *train],
            "one_step_with_scoring": [*UGNN, *train],
        }
        results = {job: compare(command, folder / f"cache-{job}", folder / "run") for job, command in commands.items()}
    console.report(results, "table")
