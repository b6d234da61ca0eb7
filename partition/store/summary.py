"""The figures that `ugnn inspect` reports."""

from collections.abc import Iterator
from heapq import nlargest
from typing import Any

import numpy as np

from partition.store.manifest import TableRecord, Times
from partition.store.reader import Store

_MOST_NAMES = 30
# A list that is longer than the first number is cut to the second.
_NODE_TYPES_SHOWN = (12, 2)
_RELATIONS_SHOWN = (32, 4)
_COLUMN_ROWS_SHOWN = (80, 8)


def summarize(store: Store) -> dict[str, Any]:
    """Returns a store's sizes, its cut, its balance and its columns, from the manifest."""
    manifest = store.manifest
    store.check(range(manifest.parts))

    def count_per_part(bounds: list[list[int]]) -> np.ndarray:
        return np.diff(np.array(bounds, np.int64).reshape(-1, manifest.parts + 1)).sum(0)

    loads = {
        "nodes": count_per_part([node_type.bounds for node_type in manifest.node_types]),
        "edges": count_per_part([relation.bounds for relation in manifest.relations]),
        "train": np.array(manifest.train_nodes),
    }
    edges = int(loads["edges"].sum())
    part_bytes = [0] * manifest.parts
    for file in manifest.files.values():
        part_bytes[file.part] += file.size
    return {
        "store": str(store.root),
        "version": manifest.version,
        "fingerprint": manifest.fingerprint,
        "nodes": int(loads["nodes"].sum()),
        "edges": edges,
        **({"graphs": manifest.graphs.count} if manifest.graphs else {}),
        "directed": manifest.directed,
        "parts": manifest.parts,
        "method": manifest.method,
        "edge_cut": sum(relation.cut for relation in manifest.relations) / max(edges, 1),
        "balance": {name: float(load.max() / load.mean()) for name, load in loads.items() if load.any()},
        "lightest": {name: float(load.min() / load.mean()) for name, load in loads.items() if load.any()},
        "sizes": {"total_bytes": sum(part_bytes), "largest_part_bytes": max(part_bytes)},
        "node_types": {
            node_type.name: {
                "nodes": node_type.count,
                "id_type": node_type.id_type,
                "features": node_type.features.width if node_type.features else 0,
                "classes": len(node_type.classes),
                "splits": node_type.splits,
                "random_split": node_type.random_split,
            }
            for node_type in manifest.node_types
        },
        "relations": {
            "__".join(relation.key): {"edges": relation.count, "columns": relation.columns}
            for relation in manifest.relations
        },
        "columns": [row for record in manifest.tables or [] for row in _list_columns(record)],
    }


def abridge_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Returns a summary to be read on a screen. Of long lists it keeps the largest entries, or the unused columns."""
    abridged = dict(summary)
    cuts = []
    for key, size, (most, kept) in (
        ("node_types", "nodes", _NODE_TYPES_SHOWN),
        ("relations", "edges", _RELATIONS_SHOWN),
    ):
        entries = summary[key]
        if len(entries) > most:
            sizes = {name: entry[size] for name, entry in entries.items()}
            abridged[key] = {name: entries[name] for name in nlargest(kept, sizes, key=sizes.__getitem__)}
            cuts.append(f"the {kept} largest of {len(entries):,} {key.replace('_', ' ')}")
    most, kept = _COLUMN_ROWS_SHOWN
    if len(summary["columns"]) > most:
        abridged["columns"] = sorted(summary["columns"], key=lambda row: row["used_as"] != "left out")[:kept]
        cuts.append(f"{kept} of {len(summary['columns']):,} rows of columns")
    if cuts:
        abridged["shown"] = f"{', '.join(cuts)}; `ugnn inspect format=json` gives all"
    return abridged


def _list_columns(record: TableRecord) -> Iterator[dict[str, Any]]:
    """Yields a row for each of a table's roles, and for each reason to leave columns out."""
    notes = {"label": record.label, "time": record.times and _describe_range(record.times)}
    notes["features"] = "; ".join(
        f"{name} as {how}" for name, how in list((record.encodings or {}).items())[:_MOST_NAMES]
    )
    for role, names in record.columns.items():
        yield {"table": record.key, "columns": names, "used_as": role, "note": notes.get(role) or ""}
    for reason in dict.fromkeys(record.left_out.values()):
        names = [name for name, its_reason in record.left_out.items() if its_reason == reason]
        yield {"table": record.key, "columns": names, "used_as": "left out", "note": reason}


def _describe_range(times: Times) -> str:
    if not times.since_1970:
        return f"from {times.first} to {times.last}"
    unit = "ns" if times.nanoseconds else "us"
    first, last = np.datetime_as_string(np.array([times.first, times.last], f"datetime64[{unit}]"), "auto")
    return f"from {first} to {last}"


def list_table_lines(records: list[TableRecord]) -> Iterator[str]:
    """Yields a line of the log for each table: what each of its columns was used as, or why it was not."""
    for record in records:
        clauses = []
        for row in _list_columns(record):
            more = len(row["columns"]) - _MOST_NAMES
            names = ", ".join(name or "(no name)" for name in row["columns"][:_MOST_NAMES])
            names += f" and {more:,} more" if more > 0 else ""
            clauses.append(f"{row['used_as']}: {names}" + (f" ({row['note']})" if row["note"] else ""))
        yield f"{record.key}: {'; '.join(clauses) or 'no rows'}"
