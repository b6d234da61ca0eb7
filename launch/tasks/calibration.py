"""Calibrates a classifier's probabilities on its validation examples, by a temperature and a bias for each class."""

import tempfile
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor, nn

from launch.tasks.budget import slice_rows
from partition.files.location import name_full_disk
from partition.mixing import fractions
from sampling.distributed.channel import Channel

ScoredRows = Iterable[tuple[np.ndarray, Tensor, Tensor]]
"""For each batch: its examples' numbers, their logits and their labels."""

_MOST_LOGITS = 1 << 20
_LEAST_EXAMPLES = 1000
_SAMPLE_STREAM = 11  # a stream of randomness
_BIAS_DEVIATION = 2.0  # of its prior; that of the logarithm of the scale is 1


class Calibration(nn.Module):
    """Gives logits * scale + bias, where the scale is one over the temperature. With two classes: Platt scaling."""

    scale: Tensor
    bias: Tensor

    def __init__(self, width: int, fits_bias: bool) -> None:
        super().__init__()
        self.fits_bias = fits_bias
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("bias", torch.zeros(width))

    def forward(self, logits: Tensor) -> Tensor:
        return logits * self.scale + self.bias

    def fit(
        self, logits: Tensor, labels: Tensor, measure_loss: Callable[[Tensor, Tensor], Tensor], expected_bias: Tensor
    ) -> None:
        """Minimises `measure_loss`, a summed negative log-likelihood of some calibrated logits and their labels.

        Gaussian priors around a scale of 1 and the `expected_bias` keep the result finite where the examples are few,
        are all classified rightly, or lack a class. The scale stays positive, so no ranking changes.
        """
        log_scale = torch.zeros((), dtype=torch.float64, requires_grad=True)
        shift = torch.zeros(len(self.bias), dtype=torch.float64, requires_grad=self.fits_bias)
        fitted = [log_scale, shift] if self.fits_bias else [log_scale]
        optimizer = torch.optim.LBFGS(fitted, max_iter=200, tolerance_change=1e-12, line_search_fn="strong_wolfe")

        def compute_gradients() -> Tensor:
            optimizer.zero_grad()
            prior = (log_scale.square() + (shift / _BIAS_DEVIATION).square().sum()) / 2
            count = max(len(logits), 1)
            (prior / count).backward()
            total = prior.detach() / count
            for rows in slice_rows(*logits.shape):
                calibrated = logits[rows].double() * log_scale.exp() + (expected_bias + shift)
                loss = measure_loss(calibrated, labels[rows].double()) / count
                loss.backward()
                total += loss.detach()
            return total

        optimizer.step(compute_gradients)
        self.scale.copy_(log_scale.detach().exp().float())
        self.bias.copy_((expected_bias + shift.detach()).float())


def gather_sample(batches: ScoredRows, count: int, width: int, channel: Channel) -> tuple[Tensor, Tensor]:
    """Returns, on every rank, the logits and the labels of all `count` examples, or of a sample. Collective.

    The sample follows from the examples' numbers, so it is the same on any ranks. Labels are [examples, columns].
    Both are float32, and are mapped from a scratch file, since even the smallest sample grows with the classes.
    """
    share = max(_MOST_LOGITS // width, _LEAST_EXAMPLES) / count
    with tempfile.TemporaryFile(prefix="ugnn-scratch-") as file:
        for examples, logits, labels in batches:
            kept = torch.from_numpy(np.flatnonzero(fractions(_SAMPLE_STREAM, examples) < share))
            label_columns = labels.cpu() if labels.ndim == 2 else labels.cpu()[:, None]
            rows = torch.cat([logits.cpu()[kept].float(), label_columns[kept].float()], 1).numpy()
            rows = np.concatenate(channel.gather(rows))
            with name_full_disk(tempfile.gettempdir()):
                file.write(rows.tobytes())
                file.flush()
        values = np.memmap(file, np.float32, "c") if file.tell() else np.empty(0, np.float32)
    sample = torch.from_numpy(values.reshape(-1, rows.shape[1]))
    return sample[:, :width], sample[:, width:]
