"""Where a run errs, from the validation predictions that it has written. No test label is read."""

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from launch.analysis.edges import count_in_degrees
from launch.analysis.findings import Rows
from launch.inference.trained import TrainedModel
from partition.files.location import Location
from sampling.data.ids import find_nodes

DEGREE_BOUNDS = np.r_[0, 2 ** np.arange(33)]

_MOST_VALUES = 4_000_000  # of outputs; more examples than that allows are thinned evenly
_MOST_EXAMPLES = 500_000
_NUM_BINS = 10
_NUM_CONFUSIONS = 10
_RANK_BOUNDS = np.r_[1, 2, 4, 11, 31, 101, 301, 10 ** np.arange(3, 11) + 1]


def measure_mistakes(trained: TrainedModel, file: Location) -> dict[str, Any]:
    """Returns those of the diagnosis's keys that apply to the task. A run that has not finished has no such file."""
    target = trained.meta.target
    if not file.exists():
        return {}
    table = _read_sample(file, min(_MOST_EXAMPLES, max(1, _MOST_VALUES // target.width)))
    if not len(table) or not {"label", "prediction"} <= set(table.column_names):
        return {}

    if target.kind == "number":
        return _measure_errors(trained, table)
    if target.kind == "link":
        return _measure_ranks(trained, table)
    measured: dict[str, Any] = {}
    if target.kind == "class":
        measured["confusions"] = _list_confusions(table)
    if target.kind in ("class", "multi") and "probabilities" in table.column_names:
        measured |= _measure_calibration(table, target.classes, target.kind)
    return measured


def average_in_bins(name: str, scores: np.ndarray, values: np.ndarray, bounds: np.ndarray, unit: str) -> Rows:
    """Returns the mean score, and the number of `unit`, in each bin of `values` that has any. NaN is in none."""
    known = ~np.isnan(values)
    counts = np.histogram(values[known], bounds)[0].tolist()
    sums = np.histogram(values[known], bounds, weights=scores[known].astype(np.float64))[0].tolist()
    return [
        {"from": low, "to": high, unit: count, name: total / count}
        for (low, high), count, total in zip(pairwise(bounds.tolist()), counts, sums, strict=True)
        if count
    ]


def _read_sample(file: Location, most_rows: int) -> pa.Table:
    with file.open() as source:
        parquet = pq.ParquetFile(source)
        stride = 1 + parquet.metadata.num_rows // most_rows
        batches = [batch.take(np.arange(0, len(batch), stride)) for batch in parquet.iter_batches(4096)]
        return pa.Table.from_batches(batches, parquet.schema_arrow).combine_chunks()


def _to_matrix(column: pa.ChunkedArray) -> np.ndarray:
    values = pc.list_flatten(column) if pa.types.is_nested(column.type) else column
    return values.to_numpy().astype(np.float64).reshape(len(column), -1)


def _list_confusions(table: pa.Table) -> Rows:
    """Returns the commonest wrong answers, each with its share of the examples that have that label."""
    pairs = table.group_by(["label", "prediction"]).aggregate([([], "count_all")])
    totals = {row["values"]: row["counts"] for row in pc.value_counts(table["label"]).to_pylist()}
    wrong = pairs.filter(pc.field("label") != pc.field("prediction"))
    commonest = wrong.sort_by([("count_all", "descending"), ("label", "ascending"), ("prediction", "ascending")])
    return [
        {
            "label": row["label"],
            "prediction": row["prediction"],
            "examples": row["count_all"],
            "share": row["count_all"] / totals[row["label"]],
        }
        for row in commonest[:_NUM_CONFUSIONS].to_pylist()
    ]


def _measure_calibration(table: pa.Table, classes: list[Any], kind: str) -> dict[str, Any]:
    """Compares probabilities with frequencies: that of the likeliest class or, of sets of classes, that of each."""
    probabilities = _to_matrix(table["probabilities"])
    labels = table["label"].chunk(0)
    rows = pc.list_parent_indices(labels).to_numpy() if kind == "multi" else np.arange(len(labels))
    names = labels.flatten() if kind == "multi" else labels
    is_true = np.zeros(probabilities.shape, bool)
    is_true[rows, pc.index_in(names, pa.array(classes)).to_numpy()] = True
    if kind == "class":
        is_true = is_true[np.arange(len(is_true)), probabilities.argmax(1)]
        probabilities = probabilities.max(1)

    stated = probabilities.ravel()
    bounds = np.arange(_NUM_BINS + 1) / _NUM_BINS
    bins = average_in_bins("probability", stated, stated, bounds, "examples")
    for row, observed in zip(bins, average_in_bins("mean", is_true.ravel(), stated, bounds, "examples"), strict=True):
        row["frequency"] = observed["mean"]
    error = sum(row["examples"] * abs(row["frequency"] - row["probability"]) for row in bins) / len(stated)
    return {"calibration_error": error, "calibration": bins}


def _measure_errors(trained: TrainedModel, table: pa.Table) -> dict[str, Any]:
    predictions = _to_matrix(table["prediction"])
    labels = _to_matrix(table["label"])
    rows, columns = np.nonzero(np.isfinite(labels) & np.isfinite(predictions))
    if not len(rows):
        return {}
    predictions, labels = predictions[rows, columns], labels[rows, columns]
    errors = predictions - labels

    deciles = np.array_split(np.argsort(predictions, kind="stable"), min(_NUM_BINS, len(rows)))
    counts, bounds = np.histogram(errors, 3 * _NUM_BINS)
    degrees = _read_degrees(trained, table)
    return {
        "labels_by_prediction": [
            {"prediction": float(predictions[own].mean()), "label": float(labels[own].mean()), "examples": len(own)}
            for own in deciles
        ],
        "errors": [
            {"from": low, "to": high, "examples": count}
            for (low, high), count in zip(pairwise(bounds.tolist()), counts.tolist(), strict=True)
        ],
        "error_by_degree": average_in_bins("mae", np.abs(errors), degrees[rows], DEGREE_BOUNDS, "examples"),
    }


def _measure_ranks(trained: TrainedModel, table: pa.Table) -> dict[str, Any]:
    """A link is ranked at each of its ends. A recommended item has no rank if it misses the user's list."""
    names = [name for name in ("src_rank", "dst_rank", "rank") if name in table.column_names]
    if not names:
        return {}
    ranks = np.concatenate([table[name].cast(pa.float64()).fill_null(np.inf).to_numpy() for name in names])
    counts = np.histogram(np.ceil(ranks[np.isfinite(ranks)]), _RANK_BOUNDS)[0].tolist()
    rows = [
        {"from": low, "to": high, "examples": count, "share": count / len(ranks)}
        for (low, high), count in zip(pairwise(_RANK_BOUNDS.tolist()), counts, strict=True)
        if count
    ]
    degrees = np.tile(_read_degrees(trained, table), len(names))
    return {"ranks": rows, "mrr_by_degree": average_in_bins("mrr", 1 / ranks, degrees, DEGREE_BOUNDS, "examples")}


def _read_degrees(trained: TrainedModel, table: pa.Table) -> np.ndarray:
    """Returns each node's in-degree in the store, or the lesser of an edge's ends. Graphs have NaN."""
    store = trained.visibility.store
    task = trained.task
    degrees = np.full(len(table), np.nan)
    if task.level == "graph" or store.manifest.fingerprint != trained.meta.store:
        return degrees

    by_type = {ntype: count_in_degrees(store, ntype) for ntype in store.ntypes}

    def look_up(ntype: str, ids: pa.ChunkedArray) -> np.ndarray:
        return by_type[ntype][find_nodes(store, ntype, ids, "the run's predictions")]

    if task.level == "node":
        return look_up(str(task.config.node_type), table["id"]).astype(np.float64)
    for _, index in task.tables(store.manifest):
        relation = store.manifest.relations[index]
        rows = np.arange(len(table))
        if "relation" in table.column_names:
            spellings = pa.array([relation.name, "__".join(relation.key)])
            rows = rows[pc.is_in(table["relation"], spellings).to_numpy()]
        if len(rows):
            src_degrees = look_up(relation.src_type, table["src"].take(rows))
            degrees[rows] = np.minimum(src_degrees, look_up(relation.dst_type, table["dst"].take(rows)))
    return degrees
