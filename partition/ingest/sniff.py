"""What a table's first rows say about its columns, in the config's words."""

import re
from contextlib import closing
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from partition.config import Column
from partition.errors import DataError
from partition.ingest.cells import Cells, is_list, is_text, simplified
from partition.ingest.tables import Table, plain

_SAMPLE_ROWS, _MOST_CATEGORIES, _LEAST_RANGE = 2000, 200, 8


def column_at(table: Table, at: int) -> Column:
    """By name, where that is not ambiguous."""
    names = [plain(name) for name in table.names or []]
    clear = names and names.count(names[at]) == 1 and not re.search(r"^$|\.\.|\.npy$", names[at])
    return table.name(at) if clear else at


def encodings_of(table: Table, positions: list[int]) -> dict[int, dict[str, Any]]:
    """For each column that can be a feature, the options that it needs."""
    with closing(table.batches(positions or [0], _SAMPLE_ROWS)) as batches:  # type: ignore[type-var]
        sample, found = next((batch for batch in batches if len(batch[0])), []), dict[int, dict[str, Any]]()
    for at, column in zip(positions, sample, strict=False):
        values = simplified(column[:_SAMPLE_ROWS])
        try:
            if (finite := np.isfinite(Cells(table, table.name(at), values, str, False).matrix())).any():
                found[at] = {} if finite.all() else {"fill": "mean"}
        except DataError:
            words = simplified(values.flatten()) if is_list(values) else values
            if is_text(words) and _are_categories(words):
                found[at] = {"encode": "multi_hot" if is_list(values) else "categorical"}
    return found


def _are_categories(words: pa.Array) -> bool:
    return 1 < len(words.drop_null().unique()) <= min(_MOST_CATEGORIES, len(words) // 2)


def features_of(table: Table, encodings: dict[int, dict[str, Any]]) -> list[Any]:
    """A long run of like columns is a range."""
    features = []
    for (_, options), members in groupby(enumerate(encodings), lambda pair: (pair[1] - pair[0], encodings[pair[1]])):
        run = [at for _, at in members]
        columns = [f"{run[0]}..{run[-1]}"] if len(run) >= _LEAST_RANGE else [column_at(table, at) for at in run]
        features += [{"column": column, **options} if options else column for column in columns]
    return features
