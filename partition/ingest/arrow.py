"""Brings Arrow's many types of column down to the few that the readers handle."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def is_text(values: pa.Array) -> bool:
    return pa.types.is_large_string(values.type)


def is_list(values: pa.Array) -> bool:
    return hasattr(values.type, "value_field")


def to_mask(values: pa.Array) -> np.ndarray:
    return values.fill_null(False).to_numpy(zero_copy_only=False)


def simplify(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Returns one plain array, with one type for all text and one for decimals."""
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    if pa.types.is_dictionary(values.type):
        return simplify(values.dictionary).take(values.indices)
    if isinstance(values.type, pa.BaseExtensionType):
        return simplify(values.storage)
    if values.type == pa.binary(16):
        return _spell_uuids(values)
    if pa.types.is_struct(values.type) and values.type.names == ["type", "size", "indices", "values"]:
        return _expand_spark_vectors(values)
    if pa.types.is_float16(values.type):
        return values.cast(pa.float32())
    if pa.types.is_string(values.type) or pa.types.is_string_view(values.type):
        return values.cast(pa.large_string())
    if pa.types.is_decimal(values.type):
        text = values.cast(pa.large_string())
        return text.cast(pa.float64()) if values.type.scale else as_integers(text)
    return values


def _spell_uuids(values: pa.Array) -> pa.Array:
    """Writes 16 bytes as a UUID is usually written."""
    content = memoryview(values.buffers()[1] or b"")[16 * values.offset : 16 * (values.offset + len(values))]
    digits = pa.Array.from_buffers(pa.binary(32), len(values), [None, pa.py_buffer(content.hex().encode())])
    text = pc.replace_substring_regex(digits.cast(pa.large_string()), "^(.{8})(.{4})(.{4})(.{4})", r"\1-\2-\3-\4-")
    return pc.if_else(values.is_valid(), text, None)


def _expand_spark_vectors(vectors: pa.Array) -> pa.Array:
    """Turns Spark ML's vectors into lists. Those of type 0 are sparse: a size, and indices beside the values."""
    vector_types, sizes, indices, values = vectors.flatten()
    is_sparse = to_mask(pc.equal(vector_types, 0))
    counts = pc.list_value_length(values).fill_null(0).to_numpy()
    lengths = np.where(is_sparse, sizes.fill_null(0).to_numpy(), counts)
    rows = np.repeat(np.arange(len(vectors)), counts)
    places = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    sparse_indices = indices.filter(is_sparse).flatten().to_numpy()
    if (
        len(sparse_indices) != is_sparse[rows].sum()
        or ((sparse_indices < 0) | (sparse_indices >= lengths[rows[is_sparse[rows]]])).any()
    ):
        return vectors  # Not what Spark writes, so it is refused for its type.
    places[is_sparse[rows]] = sparse_indices
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    dense = np.zeros(offsets[-1], np.float32)
    dense[offsets[rows] + places] = values.flatten().to_numpy(zero_copy_only=False)
    return pa.LargeListArray.from_arrays(offsets, dense, mask=vectors.is_null())


def as_integers(text: pa.Array) -> pa.Array:
    """Returns text as int64 if that loses nothing, as it would of "007" or "+7". Otherwise it stays text."""
    try:
        integers = text.cast(pa.int64())
    except pa.ArrowInvalid:
        return text
    return text if pc.equal(integers.cast(text.type), text).false_count else integers
