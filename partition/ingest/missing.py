"""The ways in which a cell says that it has no value."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from partition.ingest.arrow import is_text

NO_VALUE = ["", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "<na>", "nat"]
NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def null_missing(values: pa.Array, spellings: list[str] | None) -> pa.Array:
    """Puts null for the user's spellings of "no value". A number matches however it is written."""
    if not spellings:
        return values
    numbers = pa.array([float(word) for word in spellings if re.match(NUMBER, word)], pa.float64())
    if is_text(values):
        is_missing = pc.is_in(values, pa.array(spellings, values.type))
        if len(numbers):
            written = pc.if_else(pc.match_substring_regex(values, NUMBER), values, None).cast(pa.float64())
            is_missing = pc.or_(is_missing, pc.is_in(written, numbers))
    elif pa.types.is_floating(values.type):
        is_missing = pc.is_in(values, numbers.cast(values.type, safe=False))
    elif pa.types.is_integer(values.type):
        is_missing = pc.is_in(values.cast(pa.float64(), safe=False), numbers)
    else:
        return values
    return pc.if_else(is_missing, None, values)


def drop_missing(values: pa.Array, keep_places: bool = False) -> pa.Array:
    """Leaves out null, NaN and the usual words for no value or, to `keep_places`, makes them null."""
    if is_text(values):
        values = pc.if_else(pc.is_in(pc.utf8_lower(values), pa.array(NO_VALUE, values.type)), None, values)
    elif pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
    return values if keep_places else values.drop_null()
