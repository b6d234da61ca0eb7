"""An LSTM that reads a node's neighbours one after another."""

from typing import Literal

import torch
from torch import Tensor, nn

from unified.errors import LayerError
from unified.graph.indexing import gather_rows, sum_by_index
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.propagation.pooling import Pooling
from unified.slots.registry import Count, filling


@filling("propagation", "lstm")
class NeighbourLSTM(Pooling):
    """The `last` output, or the `mean` output, of an LSTM over the neighbours' messages; 0 where there are none.

    The messages are ordered by their projection on a direction that each training step draws anew. That stands for a
    random order, and is the same on any ranks and in any store. Of more than `longest`, evenly spaced ones are read.
    If it is `bidirectional`, each direction fills half of the width.
    """

    divisible = False
    mixes_columns = True

    def __init__(
        self,
        shape: Shape,
        *,
        output: Literal["last", "mean"] = "last",
        bidirectional: bool = False,
        longest: Count = 25,
    ) -> None:
        super().__init__(shape)
        num_directions = 1 + bidirectional
        if shape.message % num_directions:
            raise LayerError(f"a bidirectional `lstm` needs messages of an even width, not {shape.message}")
        self.cells = nn.ModuleList(
            nn.LSTMCell(shape.message, shape.message // num_directions) for _ in range(num_directions)
        )
        self.averages = output == "mean"
        self.longest = longest
        self.step = 0

    def set_step(self, step: int) -> None:
        self.step = step

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        edges = self.message_edges(incoming)
        by_key = self._project(values)[edges.sources].argsort(stable=True)
        ordered_sources = edges.sources[by_key[edges.targets[by_key].argsort(stable=True)]]

        # With the longest sequences first, those that are still running at any time are a prefix of the nodes.
        degrees, nodes = edges.offsets.diff().sort(descending=True, stable=True)
        lengths = degrees.clamp(max=self.longest)
        is_running = torch.arange(self.longest, device=lengths.device)[:, None] < lengths
        times, ranks = is_running.nonzero().T
        batch_sizes = [size for size in is_running.sum(1).tolist() if size] or [0]
        is_last = times == lengths[ranks] - 1
        shares = (1 / lengths[ranks].to(values.dtype) if self.averages else is_last)[:, None, None]

        results = []
        for cell, positions in zip(self.cells, (times, lengths[ranks] - 1 - times), strict=False):
            places = edges.offsets[nodes[ranks]] + (2 * positions + 1) * degrees[ranks] // (2 * lengths[ranks])
            outputs = _run_cell(cell, gather_rows(values, ordered_sources[places]), batch_sizes)
            results.append(sum_by_index(shares * outputs, nodes[ranks], edges.num_dst))
        return torch.cat(results, 2).to(values.dtype)

    def _project(self, values: Tensor) -> Tensor:
        """Returns the key that orders each row. Outside training the direction is always the same."""
        rows = values.detach().flatten(1).double()
        columns = torch.arange(1, rows.shape[1] + 1, dtype=rows.dtype, device=rows.device)
        return rows @ (columns.square() * (1 + self.step * self.training)).sin()


def _run_cell(cell: nn.Module, inputs: Tensor, batch_sizes: list[int]) -> Tensor:
    """Returns an output for each of the packed `inputs`, [rows, channels, width]. Each channel is its own sequence."""
    state = None
    outputs = []
    for at_one_time in inputs.split(batch_sizes):
        rows = at_one_time.flatten(0, 1)
        state = cell(rows, None if state is None else tuple(part[: len(rows)] for part in state))
        outputs.append(state[0])
    return torch.cat(outputs).unflatten(0, inputs.shape[:2])
