"""The time and memory of each stage of a job, from its tables to its embeddings. `benchmarks.directions` runs it.

It first does the same on a tiny graph, so that no figure includes an import or a kernel's compilation. A stage's memory
is the most anonymous memory that the process held in it, less what it held at its start. Linux only.
"""

import ctypes
import gc
import json
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from launch import console, machine
from launch.api import Job
from launch.runs.folder import RunFolder
from launch.training.dense_adam import DenseAdam
from launch.training.scoring import Scorer
from launch.training.state import TrainingState
from launch.training.trainer import Trainer
from partition.arrays import to_arrow

_STEPS = 4
_INTERVAL = 0.01
_OUTPUTS_AT_ONCE = 1 << 21


@dataclass
class Cost:
    seconds: float = 0.0
    bytes: int = 0
    needed_seconds: float = 0.0
    """This and `needed_bytes` are what the weights and the outputs themselves need of it."""
    needed_bytes: int = 0


def _count_held_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem")))


class Stages:
    def __init__(self, folder: Path, keys: list[str], clock: Callable[[], float]) -> None:
        """`folder` holds the `tables`, and gets the store and the run."""
        self.folder = folder
        self.job = Job(f"data.dir={folder}/tables", f"store={folder}/store", f"run={folder}/run", "device=cpu", *keys)
        console.start_logging(False)
        self.clock = clock
        self.costs: dict[str, Cost] = {}

    @contextmanager
    def _measure(self, stage: str) -> Iterator[Cost]:
        # Memory that an earlier stage has freed is handed back, or this one would use it unseen.
        gc.collect()
        pa.default_memory_pool().release_unused()
        ctypes.CDLL(None).malloc_trim(0)
        held = [_count_held_bytes()]
        has_ended = threading.Event()

        def watch() -> None:
            while not has_ended.wait(_INTERVAL):
                held.append(_count_held_bytes())

        threading.Thread(target=watch, daemon=True).start()
        cost = self.costs[stage] = Cost()
        start = self.clock()
        yield cost
        cost.seconds = self.clock() - start
        has_ended.set()
        cost.bytes = max(*held, _count_held_bytes()) - held[0]

    def _time(self, work: Callable[[], object]) -> float:
        """Returns the least of three times."""
        seconds = []
        for _ in range(3):
            start = self.clock()
            work()
            seconds.append(self.clock() - start)
        return min(seconds)

    def partition(self) -> None:
        with self._measure("partition"):
            self.job.partition()

    def train_and_infer(self) -> None:
        with machine.set_up_rank(self.job.config, self.job.ranks) as device:
            with self._measure("set-up"):
                trainer = Trainer(self.job.config, self.job.graph, device)
                trainer.prepare(_STEPS)
            self._take_steps(trainer)
            self._save_and_score(trainer)
        with self._measure("inference"):
            self.job.infer()
        shutil.rmtree(self.folder / "run")
        self._add_needs(trainer)

    def _take_steps(self, trainer: Trainer) -> None:
        """A step's time includes making its batch, which a job does meanwhile. It is the median of a few."""
        seconds = []
        with self._measure("step") as cost:
            for step in range(_STEPS):
                start = self.clock()
                trainer.step(step, trainer.loader.batch(step))
                seconds.append(self.clock() - start)
        cost.seconds = float(np.median(seconds[1:]))

    def _save_and_score(self, trainer: Trainer) -> None:
        run = RunFolder(self.job.config.path("run"), trainer.ranks)
        run.write_config(trainer.config)
        state = TrainingState(trainer, run)
        state.progress.step = _STEPS
        state.update_best(None)
        state.save_best()
        with self._measure("scoring"):
            scorer = Scorer(trainer)
            metrics = scorer.score(["val", "test"], lambda _: None, scorer.build_writer(run))
            scorer.score_baseline(list(metrics))

    def _add_needs(self, trainer: Trainer) -> None:
        """The weights need a gradient and Adam's two moments. Outputs are streamed, so only a step's need memory."""
        costs = self.costs
        num_weights = sum(parameter.numel() for parameter in trainer.network.parameters())
        costs["set-up"].needed_bytes = costs["inference"].needed_bytes = 4 * num_weights
        costs["set-up"].needed_seconds = self._time(lambda: torch.empty(num_weights).uniform_())
        costs["step"].needed_bytes = 3 * 4 * num_weights
        costs["step"].needed_seconds = self._time_update(num_weights)
        if trainer.data.target.kind != "class":
            return
        examples = trainer.data.examples
        readout = torch.nn.Linear(trainer.config.model.hidden, trainer.width)
        batch_size = min(trainer.config.train.batch_size, len(examples["train"]))
        costs["step"].needed_bytes += 2 * 4 * batch_size * trainer.width  # the logits and their gradient
        costs["step"].needed_seconds += self._time_loss(readout, batch_size)
        num_nodes = trainer.graph.schema(trainer.data.tables[0]).count
        row_seconds = self._time_prediction(readout, num_nodes)
        costs["scoring"].needed_seconds = row_seconds * (len(examples["val"]) + len(examples["test"]))
        costs["inference"].needed_seconds = row_seconds * num_nodes

    def _time_update(self, num_weights: int) -> float:
        """Times writing a gradient and torch's fused Adam, for so many weights in one tensor."""
        weights = torch.nn.Parameter(torch.zeros(num_weights))
        weights.grad = gradient = torch.empty(num_weights)
        adam = DenseAdam([weights], [0.0], decoupled=False)

        def update() -> None:
            gradient.fill_(1)
            adam.step(0.01, torch.tensor(False))

        return self._time(update)

    def _time_loss(self, readout: torch.nn.Linear, batch_size: int) -> float:
        """Times torch's linear map and cross-entropy, forwards and backwards."""
        rows = torch.randn(batch_size, readout.in_features, requires_grad=True)
        labels = torch.zeros(batch_size, dtype=torch.long)
        return self._time(lambda: torch.nn.functional.cross_entropy(readout(rows), labels).backward())

    @torch.no_grad()
    def _time_prediction(self, readout: torch.nn.Linear, num_rows: int) -> float:
        """Returns the time for each row of torch's linear map and softmax, and of putting plain Parquet on the disk."""
        rows = torch.randn(num_rows, readout.in_features)
        schema = pa.schema({"probabilities": pa.list_(pa.float32(), readout.out_features)})
        options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        start = self.clock()
        with (self.folder / "sample.parquet").open("wb") as file:
            with pq.ParquetWriter(file, schema, **options) as writer:
                for piece in rows.split(_OUTPUTS_AT_ONCE // readout.out_features):
                    writer.write_table(pa.table([to_arrow(readout(piece).softmax(1).numpy())], schema))
            os.fsync(file.fileno())
        return (self.clock() - start) / len(rows)


def main(tiny_folder: str, folder: str, last_stage: str, clock_name: str, *keys: str) -> None:
    clock = time.process_time if clock_name == "cpu" else time.perf_counter
    tiny, measured = (Stages(Path(each), list(keys), clock) for each in (tiny_folder, folder))
    tiny.partition()
    measured.partition()  # It comes before any training, which changes how the process allocates memory.
    if last_stage != "partition":
        tiny.train_and_infer()
        measured.train_and_infer()
    print(json.dumps({stage: asdict(cost) for stage, cost in measured.costs.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
