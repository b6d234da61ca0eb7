"""The loop of a peer that runs in an environment of its own, on a folder of arrays. It imports nothing of ours.

Each line of input is [what, first step, last step]. Each line of output has the clock after each step, and its edges.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

RunSteps = Callable[[Tensor, bool], Iterator[list[int]]]
"""Is given a row of seeds for each step, and whether to train. After each, it yields its blocks' edge counts."""


def serve(set_up: Callable[[dict[str, Any], dict[str, Tensor]], RunSteps]) -> None:
    """Answers requests until the input ends. `set_up` is given the settings and the arrays."""
    folder = Path(sys.argv[1])
    settings = json.loads((folder / "settings.json").read_text())
    torch.set_num_threads(settings["threads"])
    arrays = {file.stem: torch.from_numpy(np.load(file)) for file in folder.glob("*.npy")}
    run_steps = set_up(settings, arrays)
    for line in sys.stdin:
        what, first, last = json.loads(line)
        clock = []
        edges = []
        for edge_counts in run_steps(arrays["seeds"][first:last], what == "step"):
            clock.append(time.perf_counter())
            edges.append(edge_counts)
        print(json.dumps({"clock": clock, "edges": edges}), flush=True)
