"""Scales each feature by statistics of the training rows. They are buffers, so they travel with the weights."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from unified.features import FeatureLayout
from unified.graph.indexing import can_read_values

Scaling = Literal["auto", "none", "standardize", "minmax"]
SummarizeAll = Callable[[Callable[[Tensor], Tensor]], Tensor]
"""Applies a function to every chunk of training rows, wherever it lies, and stacks the results."""

# `auto` leaves a table alone while all its features are within these limits.
_LARGEST_SIZE = 4.0  # the root mean square of the values other than 0
_SMALLEST_SIZE = 0.003
_LARGEST_VALUE = 30.0
_SMALLEST_DEVIATION = 0.05  # of a feature that is mostly not 0

_UNBOUNDED = torch.finfo(torch.float32).max
_LONG_TAIL = 4.0  # size over geometric mean, which is 1.9 for a normal distribution and 2.5 for an exponential one


class _Statistics(NamedTuple):
    """Each is a vector with an entry for every feature."""

    rows: Tensor
    mean: Tensor
    deviation: Tensor
    low: Tensor
    high: Tensor
    nonzero: Tensor

    @classmethod
    def merge(cls, summaries: Tensor) -> "_Statistics":
        counts, means, variances, lows, highs, nonzero = summaries.unbind(1)
        shares = counts / counts.sum(0).clamp(min=1)
        mean = (shares * means).sum(0)
        deviation = (shares * (variances + (means - mean) ** 2)).sum(0).sqrt()
        return cls(counts.sum(0), mean, deviation, lows.amin(0), highs.amax(0), nonzero.sum(0))

    @property
    def size(self) -> Tensor:
        """The root mean square of the values other than 0."""
        return ((self.deviation**2 + self.mean**2) * self.rows / self.nonzero.clamp(min=1)).sqrt()


class Scaler(nn.Module):
    """Maps features [rows, width] to (features - shift) / spread. Nothing is clipped, unless it is `bounded`.

    Under `standardize` and `minmax`, a feature that is constant in training is shifted to 0 and not scaled.

    `auto` changes nothing if all the features are near unit scale already. If any is not, it standardises the dense
    ones, and divides the sparse ones that are too large or too small without moving their zeros. A feature with a long
    tail first becomes asinh(x / knee), which is linear up to its typical value and logarithmic beyond. Flags of 0 and
    1 are always left alone.

    A value that the `layout` flags as missing takes no part in the statistics, and comes out as 0.

    A `bounded` one first clips each feature to its range in training. That suits rows that are later than all those of
    training, in which a column may have drifted, or have been filled in for the first time.

    >>> scaler = Scaler("minmax", 1)
    >>> scaler.fit(lambda summarize: summarize(torch.tensor([[0.0], [10.0]]))[None])
    >>> scaler(torch.tensor([[5.0]]))
    tensor([[0.5000]])
    """

    shift: Tensor
    spread: Tensor
    knee: Tensor | None
    bounds: Tensor | None
    """[2, width]: the least and the greatest value that each feature may take."""
    flag_of: Tensor | None
    """For each feature, the position of the flag that says it is missing, or -1."""

    def __init__(
        self,
        kind: Scaling,
        width: int,
        layout: FeatureLayout = FeatureLayout(),  # noqa: B008  (frozen)
        bounded: bool = False,
    ) -> None:
        super().__init__()
        self.kind = kind
        self._unscaled = [*layout.unscaled, *(range(code.position, code.position + 2) for code in layout.categories)]
        flag_of = torch.full((width,), -1)
        for positions in layout.flagged:
            flag_of[positions.start : positions.stop] = positions.stop
        self.register_buffer("flag_of", flag_of if layout.flagged else None)
        self.register_buffer("shift", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.register_buffer("knee", torch.zeros(width) if kind == "auto" else None)  # It is 0 where there is no tail.
        self.register_buffer(
            "bounds", torch.tensor([[-_UNBOUNDED], [_UNBOUNDED]]).repeat(1, width) if bounded else None
        )

    @property
    def changes_features(self) -> bool:
        if self.bounds is not None and (self.bounds[0] == self.bounds[1]).any():  # Later values may be of any size.
            return True
        return bool(self.shift.any() or (self.spread != 1).any() or (self.knee is not None and self.knee.any()))

    def fit(self, summarize_all: SummarizeAll) -> None:
        """Reads the training rows once or, where `auto` has work to do, up to three times."""
        statistics = _Statistics.merge(summarize_all(lambda rows: self._summarize(rows, rows)))
        if not statistics.rows.any():
            return
        if self.bounds is not None:
            self.bounds.copy_(torch.stack([statistics.low, statistics.high]).nan_to_num(posinf=0, neginf=0))
            for positions in self._unscaled:
                self.bounds[:, positions.start : positions.stop] = torch.tensor([[-_UNBOUNDED], [_UNBOUNDED]])
        if self.kind == "auto":
            self._fit_where_needed(statistics, summarize_all)
            return
        is_minmax = self.kind == "minmax"
        spread = statistics.high - statistics.low if is_minmax else statistics.deviation
        self.shift.copy_(statistics.low.nan_to_num(posinf=0) if is_minmax else statistics.mean)
        self.spread.copy_(torch.where(statistics.high > statistics.low, spread, 1))

    def _fit_where_needed(self, raw: _Statistics, summarize_all: SummarizeAll) -> None:
        is_flag = (raw.low >= 0) & (raw.high <= 1) & torch.isclose(raw.mean * raw.rows, raw.nonzero, 1e-9, 0)
        is_dense = ~is_flag & (2 * raw.nonzero >= raw.rows) & (raw.high > raw.low)
        is_far = (raw.size > _LARGEST_SIZE) | (raw.size < _SMALLEST_SIZE)
        is_far |= torch.maximum(-raw.low, raw.high) > _LARGEST_VALUE
        is_far |= is_dense & (raw.deviation < _SMALLEST_DEVIATION)
        is_far &= ~is_flag
        if not is_far.any():
            return
        geometric_mean = (summarize_all(_sum_logarithms).sum(0) / raw.nonzero.clamp(min=1)).exp()
        has_tail = is_far & (raw.size > _LONG_TAIL * geometric_mean)
        statistics = raw
        if has_tail.any():
            assert self.knee is not None
            self.knee.copy_(geometric_mean * has_tail)
            summaries = summarize_all(lambda rows: self._summarize(self._compress_tails(rows.float()), rows))
            statistics = _Statistics.merge(summaries)
        self.shift.copy_(statistics.mean * is_dense)
        self.spread.copy_(torch.where(is_dense, statistics.deviation, torch.where(is_far, statistics.size, 1)))

    def _summarize(self, values: Tensor, raw: Tensor) -> Tensor:
        """Summarises `values`, whose flags are those of `raw`. A feature that is not to be scaled counts as all 0."""
        values = values.to(torch.float64, copy=True)
        for positions in self._unscaled:
            values[:, positions.start : positions.stop] = 0
        return _summarize(values) if self.flag_of is None else _summarize_present(values, self._find_missing(raw))

    def _find_missing(self, features: Tensor) -> Tensor:
        assert self.flag_of is not None
        flag_of = self.flag_of.to(features.device)
        return (features.index_select(1, flag_of.clamp(min=0)) != 0) & (flag_of >= 0)

    def _compress_tails(self, features: Tensor) -> Tensor:
        if self.knee is None:
            return features
        knee = self.knee.to(features.device)
        if not can_read_values(features):
            return torch.where(knee != 0, torch.asinh(features / knee.masked_fill(knee == 0, 1)), features)
        columns = knee.nonzero()[:, 0]
        if not len(columns):
            return features
        return features.index_copy(1, columns, torch.asinh(features[:, columns] / knee[columns]).to(features.dtype))

    def forward(self, features: Tensor) -> Tensor:
        if self.bounds is not None:
            features = features.to(self.bounds.dtype).clamp(self.bounds[0], self.bounds[1])
        scaled = (self._compress_tails(features) - self.shift) / self.spread
        return scaled if self.flag_of is None else scaled.masked_fill(self._find_missing(features), 0)


def _summarize(rows: Tensor) -> Tensor:
    """Returns [6, width]: the count, mean, variance, least and greatest of each feature, and its count of nonzeros."""
    if not len(rows):
        return torch.tensor([0, 0, 0, torch.inf, -torch.inf, 0]).double()[:, None].expand(6, rows.shape[1])
    rows = rows.double()
    mean = rows.mean(0)
    variance = (rows - mean).square_().mean(0)
    count = torch.full_like(mean, len(rows))
    return torch.stack([count, mean, variance, rows.amin(0), rows.amax(0), rows.count_nonzero(0).double()])


def _summarize_present(rows: Tensor, is_missing: Tensor) -> Tensor:
    """Returns what `_summarize` does, of the values that are not missing."""
    if not len(rows):
        return _summarize(rows)
    count = (~is_missing).sum(0).double()
    present = rows.masked_fill(is_missing, 0)
    mean = present.sum(0) / count.clamp(min=1)
    variance = (rows - mean).masked_fill_(is_missing, 0).square_().sum(0) / count.clamp(min=1)
    low = rows.masked_fill(is_missing, torch.inf).amin(0)
    high = rows.masked_fill(is_missing, -torch.inf).amax(0)
    return torch.stack([count, mean, variance, low, high, present.count_nonzero(0).double()])


def _sum_logarithms(rows: Tensor) -> Tensor:
    return torch.where(rows != 0, rows.double().abs(), 1).log().sum(0)
