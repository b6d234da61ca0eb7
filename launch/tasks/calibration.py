"""Calibrates a classifier's probabilities on its validation examples, by a temperature and a bias for each class."""

import tempfile
from collections.abc import Callable, Iterable

import numpy as np
import scipy  # It loads `optimize` on first use. Torch's L-BFGS would import its compiler, which takes seconds.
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
        return (logits * self.scale).add_(self.bias)

    def fit(
        self, logits: Tensor, labels: Tensor, measure_loss: Callable[[Tensor, Tensor], Tensor], expected_bias: Tensor
    ) -> None:
        """Minimises `measure_loss`, a summed negative log-likelihood of some calibrated logits and their labels.

        Gaussian priors around a scale of 1 and the `expected_bias` keep the result finite where the examples are few,
        are all classified rightly, or lack a class. The scale stays positive, so no ranking changes.
        """
        count = max(len(logits), 1)

        def unpack(values: Tensor) -> tuple[Tensor, Tensor]:
            """Returns the logarithm of the scale, and the bias's shift."""
            return values[0], values[1:] if self.fits_bias else values.new_zeros(())

        @torch.enable_grad()
        def compute_loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
            values = torch.tensor(point, requires_grad=True)
            log_scale, shift = unpack(values)
            prior = (log_scale.square() + (shift / _BIAS_DEVIATION).square().sum()) / 2
            total = prior.item()
            (gradient,) = torch.autograd.grad(prior, values)
            for rows in slice_rows(*logits.shape):
                calibrated = logits[rows].double() * log_scale.exp() + (expected_bias + shift)
                loss = measure_loss(calibrated, labels[rows].double())
                total += loss.item()
                gradient += torch.autograd.grad(loss, values)[0]
            return total / count, gradient.numpy() / count

        start = np.zeros(1 + self.fits_bias * len(self.bias))
        options = {"maxiter": 200, "ftol": 1e-12, "gtol": 1e-7}
        fitted = scipy.optimize.minimize(compute_loss_and_gradient, start, method="L-BFGS-B", jac=True, options=options)
        log_scale, shift = unpack(torch.from_numpy(fitted.x))
        self.scale.copy_(log_scale.exp().float())
        self.bias.copy_((expected_bias + shift).float())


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
