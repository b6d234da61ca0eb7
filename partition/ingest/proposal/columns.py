"""Proposes the keys that name a table's columns: ends, id, label, time, features and node types."""

from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.config import EdgeTableConfig, FeatureConfig
from partition.errors import DataError
from partition.ingest.arrow import simplify
from partition.ingest.cells import Cells
from partition.ingest.columns import guess_columns, holds_times
from partition.ingest.keys import could_be_ids, find_index, guess_ends, guess_id
from partition.ingest.layout import find_end_types
from partition.ingest.names import (
    ENDS,
    LABEL_NAMES,
    abridge,
    is_id_name,
    split_words,
)
from partition.ingest.picks import pick_columns
from partition.ingest.proposal.table import LABEL_WORDS, Guess
from partition.ingest.sample import as_numbers, classify_content, column_at, read_sample
from partition.ingest.sources import Source
from partition.ingest.tables import fold_name

_TIME_NAMES = ("date", "timestamp", "datetime", "created_at")
_LEAST_RANGE = 8
_MOST_ID_COLUMNS = 20


def propose_ends(edges: Guess) -> list[str]:
    """Sets the keys of the ends, and returns the ids that the first rows name."""
    if not edges.source:
        return []
    try:
        keys = guess_ends(edges.source)
    except DataError:
        edges.ask("Set `src` and `dst` to the columns of an edge's ends.", "src", "dst")
        return []
    table = edges.source.tables[0]
    if table.names is None and "relation" not in keys:
        positions = [0, 1]
    else:
        picks = [edges.source.find(table, end, keys.get(end), end) for end in ("src", "dst")]
        positions = [pick for pick in picks if isinstance(pick, int)]
        has_usual_names = tuple(fold_name(table.name(at)) for at in positions) in ENDS
        if not has_usual_names:
            edges.set(**keys)
    ends = (cells.values for cells in read_sample(edges.source, positions).values())
    return [node for values in ends for node in _as_text(values).drop_null().to_pylist()]


def _as_text(ids: pa.Array) -> pa.Array:
    return pa.nulls(len(ids), pa.large_string()) if pa.types.is_nested(ids.type) else ids.cast(pa.large_string())


def propose_id(nodes: Guess, ends: pa.Array) -> None:
    """Sets `id`. Where names do not tell, it is the column that holds most of the edges' ends."""
    if not nodes.source:
        return
    source = nodes.source
    table = nodes.source.tables[0]
    try:
        keys = guess_id(source)
        nodes.set(**(keys if table.names and keys.get("id") != "graph_id" else {}))
        return
    except DataError:
        pass
    index = find_index(table)
    positions = [at for at in range(table.width) if at < _MOST_ID_COLUMNS or at == index or is_id_name(table.name(at))]
    candidates = [at for at, cells in read_sample(source, positions).items() if could_be_ids(cells)]
    num_matches = dict.fromkeys(candidates, 0)
    for part in source.tables if candidates else []:
        for batch in part.batches(candidates, 1 << 16):
            for at, column in zip(candidates, batch, strict=True):
                num_matches[at] += pc.is_in(_as_text(simplify(column)), ends).true_count
    best = [at for at in candidates if num_matches[at] == max(num_matches.values())]
    best = [at for at in best if is_id_name(table.name(at))] or best
    if len(best) != 1:
        nodes.ask("Set `id` to the column of the ids that the edges name.", "id")
        return
    nodes.set(id=column_at(table, best[0]))
    shown = "pandas' index" if best[0] == index else f"The column {table.name(best[0])!r}"
    nodes.notes.append(f"{shown} is taken for the id.")


def propose_label(nodes: Guess, passed_over: tuple[str, ...] = ()) -> None:
    """Sets `label` to a column with a label's usual name or, with no header, to a last column of words."""
    if not nodes.source:
        return
    source = nodes.source
    table = nodes.source.tables[0]
    names = [fold_name(name) for name in table.names or []]
    last = table.width - 1
    if "label" in names or source.config.label is not None:
        return
    has_coordinates = "x" in names and as_numbers(read_sample(source, [names.index("x")]).popitem()[1]) is not None
    usual = [name for name in LABEL_NAMES if name not in passed_over and not (name == "y" and has_coordinates)]
    candidates = [names.index(name) for name in usual if name in names]
    is_label_file = table.width == 2 and bool(set(split_words(nodes.name)) & LABEL_WORDS)
    if is_label_file or (last and not names and classify_content(read_sample(source, [last])[last]) == "categories"):
        candidates.append(last)
    id_column = source.find(table, "id", source.config.id, "id") or 0
    candidates = [at for at in candidates if at != id_column]
    if candidates:
        nodes.set(label=column_at(table, candidates[0]))
        nodes.notes.append(f"The column {nodes.keys['label']!r} is taken for the label.")


def propose_time(guess: Guess) -> None:
    """Passes over a `time` that holds times of day or durations, and chooses among several dates by their names."""
    if not guess.source or not guess.source.tables[0].names or guess.source.config.time is not None:
        return
    table = guess.source.tables[0]
    sample = read_sample(guess.source, list(range(table.width)))
    contents = {at: classify_content(cells) for at, cells in sample.items()}
    usual = next((at for at in sample if fold_name(table.name(at)) == "time"), None)
    if usual is not None and contents[usual] in ("dates", "numbers"):
        return
    candidates = [at for at in sample if holds_times(sample[at], contents[at])]
    candidates = [at for at in candidates if fold_name(table.name(at)) in _TIME_NAMES][:1] or candidates
    if len(candidates) > 1:
        guess.set(time="")
        guess.keys["time"] = None if usual is None else table.name(candidates[0])
        guess.notes.append('Set `time` to the column that says from when a row is known, or to "" for none.')
    elif candidates:
        guess.set(time=column_at(table, candidates[0]))
        guess.notes.append(f"The column {guess.keys['time']!r} is taken for the time from which a row is known.")
    elif usual is not None:
        guess.set(time="")
        guess.notes.append("The column `time` holds neither numbers nor dates, so it is not taken for the time.")


def propose_features(guess: Guess, foreign_ids: set[str], unfit: dict[int, str] | None = None) -> None:
    """Writes out the features that a build would guess, with their encodings. `unfit` says why others are none."""
    if not guess.source:
        return
    source = guess.source
    table = guess.source.tables[0]
    if table.names is None and source.config.label is None and guess.role != "edges":
        source = replace(source, config=source.config.model_copy(update={"label": [""]}))
    guesses = guess_columns(source)
    guess.labelled = bool(guesses.source.find_labels(table))
    guess.has_times = "time" in pick_columns(guesses.source, table)
    guesses.left_out |= unfit or {}
    options = {}
    for at, feature in guesses.source.find_features(table) if "features" in guesses.keys else []:
        assert isinstance(at, int)
        if fold_name(table.name(at)) in foreign_ids:
            guesses.left_out[at] = "it is named like an id"
        elif at not in guesses.left_out:
            options[at] = _choose_options(guesses.sample[at], feature)
    if "features" in guesses.keys:
        guess.keys["features"] = _list_features(source, options)
        guess.features = {table.name(at): own.get("encode", "number") for at, own in options.items()}
    for reason in dict.fromkeys(guesses.left_out.values()):
        unused = [
            table.name(at) or str(at) for at, its_reason in sorted(guesses.left_out.items()) if its_reason == reason
        ]
        guess.notes.append(f"Not used: {abridge(unused, 20)} ({reason}).")


def _choose_options(cells: Cells, feature: FeatureConfig) -> dict[str, Any]:
    if feature.encode:
        return {"encode": feature.encode}
    if classify_content(cells) == "numbers and words":  # The build names the word.
        return {}
    matrix = cells.to_matrix()
    is_missing = np.isnan(matrix).all(1)
    if not np.isfinite(matrix[~is_missing]).all():
        return {"fill": "mean"}
    return {"fill": "flag"} if is_missing.any() else {}


def _list_features(source: Source, options: dict[int, dict[str, Any]]) -> list[Any]:
    """Spells the `features` key. A long run of columns with the same options becomes a range."""
    features = []
    for (_, run_options), members in groupby(enumerate(options), lambda pair: (pair[1] - pair[0], options[pair[1]])):
        run = [at for _, at in members]
        is_range = len(run) >= _LEAST_RANGE
        columns = [f"{run[0]}..{run[-1]}"] if is_range else [column_at(source.tables[0], at) for at in run]
        features += [{"column": column, **run_options} if run_options else column for column in columns]
    return features


def propose_types(edges: Guess, ids: dict[str, list[str]]) -> None:
    """Sets `src_type` and `dst_type`. `ids` has the names that each node type's ids go by."""
    if "src_type" in edges.keys:
        return
    among = f", among {', '.join(ids)}" if len(ids) > 1 else ", to the same name or to different ones"
    try:
        types = find_end_types(edges.source or Source("", EdgeTableConfig(), []), ids)
    except DataError:
        edges.keys |= {"src_type": None, "dst_type": None}
        edges.notes.append(f"Set `src_type` and `dst_type`{among}.")
        return
    if len({*ids, *types}) > 1:
        edges.keys |= {"src_type": types[0], "dst_type": types[1]}
    elif "src" in edges.keys:
        edges.notes.append("Both ends are taken for one type of node. If they differ, set `src_type` and `dst_type`.")
