"""Draws the split of labelled nodes or graphs that have none."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from partition.external.spill import Spill
from partition.external.workspace import Workspace
from partition.hashing import hash_ids, split_codes
from partition.ingest.files import open_content
from partition.ingest.ids import IdMap
from partition.store.manifest import SPLITS, FileRole, NodeType, is_labelled, split_column
from partition.store.reader import Store

SHARES = (0.6, 0.2, 0.2)


def draw_split(
    work: Workspace, ids: IdMap, labels: Spill, seed: int, earlier: Store | None, like: NodeType | None
) -> np.ndarray:
    """Returns each row's split, by a hash of its id. Rows that `like`, a table of `earlier`, had drawn keep theirs.

    `ids` and `labels` are this rank's. Collective.
    """
    codes = np.zeros(len(labels), np.int8)
    values = ids.ids.mapped()
    for first, last in work.spans(len(labels), labels.row_bytes + 64):
        drawn = split_codes(hash_ids(values[first:last], seed), SHARES)
        codes[first:last] = np.where(is_labelled(labels.read(first, last)), drawn, 0)
    is_new = codes > 0
    if earlier and like and like.random_split and len(codes):
        for old_ids, old_codes in _read_split(earlier, like):
            rows = ids.find(old_ids.cast(pa.large_string()))
            kept = (rows >= 0) & (old_codes > 0) & (codes[rows] > 0)
            codes[rows[kept]] = old_codes[kept]
            is_new[rows[kept]] = False
    team = work.team
    if team.any(bool(codes.any())) and not team.any(SPLITS["train"] in codes):
        rows = np.flatnonzero(is_new if team.any(bool(is_new.any())) else codes)
        hashes = hash_ids(values.take(rows), seed)
        least = team.concatenate(np.sort(hashes)[:1]).min()
        codes[rows[hashes == least]] = SPLITS["train"]
    return codes


def _read_split(store: Store, table: NodeType) -> Iterator[tuple[pa.Array, np.ndarray]]:
    """Yields the ids and the split of each part, and reads no other column."""
    manifest = store.manifest
    names = ["id", split_column("split")]
    role: FileRole = "graphs" if table is manifest.graphs else "nodes"
    index = 0 if table is manifest.graphs else manifest.find_node_type(table.name)
    for name, file in manifest.files.items():
        place = store.layout.find(file.part, role, index)
        if (file.role, file.index) == (role, place.index):
            with open_content(store.root / name) as (content, _):
                schema = pa.ipc.open_file(content).schema
                options = pa.ipc.IpcReadOptions(included_fields=list(map(schema.get_field_index, names)))
                batch = pa.ipc.open_file(content, options=options).get_batch(0)
                batch.validate(full=True)
            batch = batch.slice(place.first, place.count)
            if len(batch):
                yield batch[names[0]], batch[names[1]].to_numpy()
