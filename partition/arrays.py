"""Between NumPy and Arrow, without copying. A matrix is a column of fixed-size lists."""

import numpy as np
import pyarrow as pa


def to_arrow(values: np.ndarray) -> pa.Array:
    """Returns a vector as an array, and a matrix as an array of fixed-size lists."""
    flat = pa.array(values.reshape(-1))
    return pa.FixedSizeListArray.from_arrays(flat, values.shape[1]) if values.ndim == 2 else flat


def common_type(*types: pa.DataType) -> pa.DataType:
    """Returns the type in which to compare ids: text if they differ, as a text file's may from day to day."""
    return types[0] if len(set(types)) == 1 else pa.large_string()


def to_numpy(column: pa.Array) -> np.ndarray:
    """Undoes `to_arrow`. The result is a read-only view.

    It goes through DLPack, since Arrow's own `to_numpy` imports pandas wherever that is installed.
    """
    if pa.types.is_fixed_size_list(column.type):
        return np.from_dlpack(column.flatten()).reshape(len(column), column.type.list_size)
    return np.from_dlpack(column)
