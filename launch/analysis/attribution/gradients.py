"""Integrated gradients (Sundararajan et al., 2017), by Captum."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from captum.attr import IntegratedGradients
from torch import Tensor

_TOLERANCE = 0.05
_ROUNDING = 1e-4
_MORE_STEPS = 4


@dataclass
class Attribution:
    """Divides the change of a score, from inputs of 0 to the real ones, among those inputs."""

    effects: list[Tensor]
    """In the shapes of the inputs."""
    score: float
    baseline: float
    """The score where all the inputs are 0."""

    @property
    def remainder(self) -> float:
        """The part of the change that the effects miss. An exact integral of a continuous score leaves none."""
        return self.score - self.baseline - sum(float(effects.double().sum()) for effects in self.effects)

    @property
    def adds_up(self) -> bool:
        """Whether the remainder is small beside the effects, some of which may cancel."""
        size = sum(float(effects.norm()) ** 2 for effects in self.effects) ** 0.5
        scale = max(abs(self.score - self.baseline), size)
        return abs(self.remainder) <= _TOLERANCE * scale + _ROUNDING * abs(self.score)


def integrate_gradients(
    compute_score: Callable[[list[Tensor]], Tensor], inputs: Sequence[Tensor], num_steps: int
) -> Attribution:
    """Takes one step at a time, so it holds no more than one pass of the model."""
    joined = torch.cat([tensor.flatten() for tensor in inputs])[None]

    def split(row: Tensor) -> list[Tensor]:
        pieces = row.split([tensor.numel() for tensor in inputs])
        return [piece.reshape(tensor.shape) for piece, tensor in zip(pieces, inputs, strict=True)]

    def forward(rows: Tensor) -> Tensor:
        # The second term gives a gradient to a score that reads none of the inputs.
        return (compute_score(split(rows[0])) + rows[0, :0].sum())[None]

    with torch.no_grad():
        score = float(forward(joined))
        baseline = float(forward(torch.zeros_like(joined)))
    attribution = Attribution(split(torch.zeros_like(joined[0])), score, baseline)
    for steps in (num_steps, _MORE_STEPS * num_steps) if joined.numel() else ():
        effects = IntegratedGradients(forward).attribute(joined, n_steps=steps, internal_batch_size=1)
        attribution.effects = split(effects[0].detach().float())
        if attribution.adds_up:
            break
    return attribution
