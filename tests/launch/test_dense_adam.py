"""The dense optimiser takes the steps of torch's own classes."""

import pytest
import torch

from launch.training.dense_adam import DenseAdam


@pytest.mark.parametrize("reference", [torch.optim.Adam, torch.optim.AdamW])
def test_steps_equal_torchs_through_a_skipped_one_and_a_restart(reference):
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(3, 2)) for _ in range(3)]
    theirs = [torch.nn.Parameter(weight.detach().clone()) for weight in ours]
    expected, state = reference(theirs, 0.1, weight_decay=0.3), {}
    for step in range(5):
        optimizer = DenseAdam(ours, [0.3] * len(ours), decoupled=reference is torch.optim.AdamW)
        optimizer.load_state(state)
        for position, (own, other) in enumerate(zip(ours, theirs, strict=True)):
            own.grad = other.grad = None if position == step else torch.randn(3, 2)
        optimizer.step(0.1, is_skipped=torch.tensor(step == 3))
        if step != 3:
            expected.step()
        state = optimizer.state()
    torch.testing.assert_close(ours, theirs)
