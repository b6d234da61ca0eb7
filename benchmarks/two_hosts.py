"""Two hosts on loopback, each pinned to a core, against one such host: `python -m benchmarks.two_hosts`.

Two hosts run with the same global batch as one, and with twice that. It takes `key=value` overrides.
"""

import os
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.measure import on_hosts
from benchmarks.rounds import training
from benchmarks.workload import prepare, trainer_for
from launch import console

ROUNDS, WARM_UP, TIMED = 3, 8, 16


def work(file: str, arguments: list[str]) -> None:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[int(os.environ["GROUP_RANK"])]])
    with trainer_for(arguments) as trainer:
        clock = training(trainer)(range(WARM_UP + TIMED))
        if trainer.ranks.rank == 0:
            seconds = median(after - before for before, after in pairwise(clock[WARM_UP - 1 :]))
            Path(file).write_text(str(trainer.config.train.batch_size / seconds))


def compare(arguments: list[str]) -> None:
    config = prepare(arguments)
    size = config.train.batch_size
    cases = {"one_host": (1, size), "two_hosts": (2, size), "two_hosts_twice_the_batch": (2, 2 * size)}
    rates: dict[str, list[float]] = {name: [] for name in cases}
    with tempfile.NamedTemporaryFile("r") as file:
        for name, (hosts, batch) in list(cases.items()) * ROUNDS:
            if on_hosts(hosts, ["-m", "benchmarks.two_hosts", file.name, *arguments, f"train.batch_size={batch}"]):
                sys.exit(f"{name} failed")
            rates[name].append(float(Path(file.name).read_text()))
    medians = {name: median(own) for name, own in rates.items()}
    ratios = {name: rate / medians["one_host"] for name, rate in medians.items()}
    console.report({"rounds": rates, "seeds_a_second": medians, "over_one_host": ratios}, config.format)


if __name__ == "__main__":
    if "RANK" in os.environ:
        work(sys.argv[1], sys.argv[2:])
    else:
        compare(sys.argv[1:])
