"""Products of rows that come in runs, each with weights of its own. The number of calls does not follow the runs."""

import numpy as np
import torch
from torch import Tensor

from unified import ops
from unified.errors import LayerError
from unified.graph.indexing import gather_rows
from unified.graph.runs import Runs
from unified.ops.affine import can_fuse
from unified.ops.cpu.grouped import GroupedProduct
from unified.ops.cpu.processor import HOLDS_TILE


def grouped_product(x: Tensor, weights: Tensor, runs: Runs) -> Tensor:
    """Computes out[i, k] = x[i, k] @ weights[the run of i, k].

    Args:
        x: [rows, heads, in_width].
        weights: [runs, heads, in_width, width]. Those of empty runs are not read.
        runs: How the rows divide.

    Returns:
        [rows, heads, width].
    """
    if weights.ndim != 4 or len(weights) != len(runs) or x.shape != (runs.num_rows, *weights.shape[1:3]):
        raise LayerError(  # The kernels do not check bounds.
            f"{tuple(x.shape)} and {tuple(weights.shape)} do not fit {runs.num_rows} rows in {len(runs)} runs"
        )
    if HOLDS_TILE and weights.numel() and can_fuse(x, weights):
        return GroupedProduct.apply(x, weights, runs.offsets)
    return _multiply_tiles(x, weights, runs)


def spread(values: Tensor, runs: Runs) -> Tensor:
    """Returns, for each row, its run's row of `values`."""
    return ops.at_targets(runs.rows_as_edges, values)


def _multiply_tiles(x: Tensor, weights: Tensor, runs: Runs) -> Tensor:
    """Cuts the runs into padded tiles, for one batched product in plain torch.

    A tile is as long as the average run, so there are at most twice the rows and twice the weights that are read.
    """
    tile = max(1, -(-runs.num_rows // len(runs.filled)))
    num_tiles = -(-runs.lengths // tile)
    run_of_tile = runs.upload(np.arange(len(runs)).repeat(num_tiles))
    shifts = runs.upload(tile * (num_tiles.cumsum() - num_tiles) - runs.offsets[:-1])
    places = torch.arange(len(x), device=x.device) + shifts[runs.rows_as_edges.targets]
    padded = x.new_zeros(len(run_of_tile) * tile, *x.shape[1:]).index_copy(0, places, x)
    tiles = padded.unflatten(0, (len(run_of_tile), tile))
    products = torch.einsum("tnkc,tkcd->tnkd", tiles, gather_rows(weights, run_of_tile))
    return gather_rows(products.flatten(0, 1), places)
