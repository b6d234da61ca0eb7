"""Adam or AdamW for the dense weights, through torch's fused kernel."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

BETAS = (0.9, 0.999)
EPSILON = 1e-8


class DenseAdam:
    """Holds the state for torch's function `adam`.

    The class `torch.optim.Adam` does the same, but imports torch's compiler, which doubles the start of a job.

    Args:
        parameters: All of the network's. A checkpoint names their state by their positions.
        weight_decays: For each, the factor of its weights that is added to its gradient.
        decoupled: Decay the weights apart from the gradient, as AdamW does.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], weight_decays: Sequence[float], decoupled: bool) -> None:
        self.parameters = parameters
        self.weight_decays = weight_decays
        self.decoupled = decoupled
        self._states: dict[int, dict[str, Tensor]] = {}
        """By position, for each parameter that has had a gradient."""

    @torch.no_grad()
    def step(self, lr: float, is_skipped: Tensor) -> None:
        """Updates the parameters that have gradients. The kernel reads `is_skipped`, so the host does not wait."""
        grads = {i: parameter.grad for i, parameter in enumerate(self.parameters) if parameter.grad is not None}
        for weight_decay in dict.fromkeys(self.weight_decays):
            group = {i: grad for i, grad in grads.items() if self.weight_decays[i] == weight_decay}
            self._update(group, lr, weight_decay, is_skipped)

    def _update(self, grads: Mapping[int, Tensor], lr: float, weight_decay: float, is_skipped: Tensor) -> None:
        states = [self._get_state(position) for position in grads]
        adam(
            params=[self.parameters[position] for position in grads],
            grads=list(grads.values()),
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            found_inf=is_skipped.float(),
            decoupled_weight_decay=self.decoupled,
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=lr,
            weight_decay=weight_decay,
            eps=EPSILON,
            maximize=False,
        )

    def state(self) -> dict[str, Tensor]:
        """Returns the state as flat tensors, named `<parameter's position>.<name>`."""
        return {f"{i}.{name}": tensor for i, state in self._states.items() for name, tensor in state.items()}

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            position, _, name = key.partition(".")
            self._get_state(int(position))[name].copy_(tensor)

    def _get_state(self, position: int) -> dict[str, Tensor]:
        if position not in self._states:
            parameter = self.parameters[position]
            self._states[position] = {
                "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
        return self._states[position]
