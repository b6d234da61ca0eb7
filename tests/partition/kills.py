"""Kills the ranks of builds at random: `python -m tests.partition.kills FOLDER SEED`. It prints what happened, as JSON.

The ranks are processes, forked from this one after it has loaded the kernels, so each costs little. A rank dies by
SIGKILL just before one of its events, which are its calls on files and its messages.
"""

import json
import multiprocessing
import os
import signal
import sys
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

import partition.assign.placement
from partition.build import build_store
from partition.config import DataConfig, PartitionConfig
from partition.external import budget
from partition.external.team import Team
from partition.ingest import GraphReader
from partition.store.publish import MANIFEST, STAGING
from partition.store.reader import Store
from partition.store.write.draft import Draft
from partition.store.write.edges import EdgeWriter
from partition.store.write.nodes import NodeWriter
from tests.graphs import awkward_graph

STAGES = {
    "opening": (Draft, "__enter__"),
    "nodes": (GraphReader, "read_nodes"),
    "edges": (GraphReader, "read_edges"),
    "adjacency": (partition.assign.placement, "build_simple_graph"),
    "placement": (partition.assign.placement, "_measure_loads"),
    "saving the placement": (Draft, "begin"),
    "writing edges": (EdgeWriter, "write"),
    "writing nodes": (NodeWriter, "write"),
    "writing offsets": (EdgeWriter, "collect_counts"),
    "committing": (Draft, "commit"),
    "removing scratch": (partition.build, "list_table_lines"),
    "clearing up": (Draft, "__exit__"),
}
"""Each lasts from the call of its function to that of the next."""

FILE_EVENTS = {"open", "os.mkdir", "os.remove", "os.rename", "os.rmdir"}


class Events:
    """Counts a rank's events by stage, and kills it at one. A stage of None stands for the whole build."""

    def __init__(self, stage, number):
        self.fatal, self.stage, self.counts = (stage, number), None, Counter()
        sys.addaudithook(lambda event, _: event in FILE_EVENTS and self.count())
        for name, (owner, attribute) in STAGES.items():
            setattr(owner, attribute, self.entering(name, getattr(owner, attribute)))

    def entering(self, name, function):
        def enter(*arguments):
            self.stage = name
            return function(*arguments)

        return enter

    def count(self):
        for stage in {None, self.stage}:
            if (stage, self.counts[stage]) == self.fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            self.counts[stage] += 1


class Pipes:
    """A transport whose connections close when a rank dies, as gloo's do."""

    def __init__(self, rank, size, connections, events):
        self.rank, self.size, self.connections, self.events = rank, size, connections, events

    def exchange(self, rows, sending, receiving):
        self.events.count()
        pieces = np.split(rows, np.cumsum(sending)[:-1])
        messages = {other: pieces[other].tobytes() for other in self.connections}
        senders = [threading.Thread(target=self.send, args=item, daemon=True) for item in messages.items()]
        for sender in senders:
            sender.start()
        try:
            for other, connection in self.connections.items():
                pieces[other] = np.frombuffer(connection.recv_bytes(), rows.dtype).reshape(-1, *rows.shape[1:])
        except (EOFError, OSError) as error:
            raise ConnectionError("lost contact with another rank") from error
        for sender in senders:
            sender.join()
        assert list(map(len, pieces)) == list(receiving)
        return np.concatenate(pieces)

    def send(self, other, message):
        with suppress(OSError):
            self.connections[other].send_bytes(message)


def build(tables, store, team=None):
    config = PartitionConfig(parts=4, method="streaming")
    return build_store(DataConfig(dir=str(tables)), config, str(store), threads=1, team=team)


def run_ranks(size, tables, store, victim=None, stage=None, number=None):
    """Returns the ranks' exit codes. Those that finish leave their counts of events beside the tables."""
    pipes = {(one, other): multiprocessing.Pipe() for one in range(size) for other in range(one)}
    ends = {pair[::step]: pipe[side] for pair, pipe in pipes.items() for side, step in ((0, 1), (1, -1))}

    def run(rank):
        for (one, _), connection in ends.items():
            if one != rank:
                connection.close()
        events = Events(stage, number if rank == victim else None)
        own = {other: connection for (one, other), connection in ends.items() if one == rank}
        try:
            build(tables, store, Team(Pipes(rank, size, own, events), [[other] for other in range(size)]))
        except ConnectionError:
            os._exit(3)
        events.fatal = None
        (tables.parent / f"events-{rank}.json").write_text(json.dumps(list(events.counts.items())))

    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank,)) for rank in range(size)]
    for process in ranks:
        process.start()
    for connection in ends.values():
        connection.close()
    for process in ranks:
        process.join()
    return [process.exitcode for process in ranks]


def kill_in_every_stage(folder, seed):
    """For each stage, a build is killed in it, goes on with other ranks and is killed anywhere, and then goes on."""
    budget._CHUNK_BYTES = (8000, 8000)
    tables = awkward_graph(folder / "tables", nodes=200, edges=800)
    build(tables, folder / "alone")
    counts = {}
    for size in (1, 2, 3):
        assert run_ranks(size, tables, folder / f"counted-{size}") == [0] * size
        counts[size] = [dict(json.loads((folder / f"events-{rank}.json").read_text())) for rank in range(size)]
    rng = np.random.default_rng(seed)
    for stage in STAGES:
        store = folder / stage
        sizes = rng.permutation([1, 2, 3]).tolist()
        if rng.random() < 0.4:  # On the same ranks, their scratch files count too.
            sizes[1] = sizes[0]
        codes = []
        for size, fatal_stage in zip(sizes, (stage, None), strict=False):
            victim = int(rng.choice([rank for rank in range(size) if fatal_stage in counts[size][rank]]))
            # A build that goes on has fewer events, and a lookup may be cached, so the last few may never come.
            number = int(rng.integers(max(int(0.9 * counts[size][victim][fatal_stage]), 1)))
            if is_unfinished(store):
                codes.append(run_ranks(size, tables, store, victim, fatal_stage, number))
            if (store / MANIFEST).exists():
                Store(store).verify()
        if is_unfinished(store):
            codes.append(run_ranks(sizes[2], tables, store))
        yield {"stage": stage, "codes": codes}


def is_unfinished(store):
    return not (store / MANIFEST).exists() or (store / STAGING / "journal.json").exists()


if __name__ == "__main__":
    print(json.dumps(list(kill_in_every_stage(Path(sys.argv[1]), int(sys.argv[2])))))
