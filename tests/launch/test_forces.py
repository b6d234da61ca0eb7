"""Jobs that need second derivatives."""

import pytest

from launch.api import Job
from tests.jobs import torchrun
from tests.launch.forces import Forces
from unified import LayerError


def test_the_default_backend_names_the_key(store, ranks, tmp_path):
    job = Job(ranks=ranks, store=str(store), run=str(tmp_path / "run"), device="cpu", sampler={"fanouts": [3]})
    with pytest.raises(LayerError, match="backend=torch"):
        job.train(Forces(job.in_width, job.out_width))


@pytest.mark.slow
def test_two_ranks_train_through_second_derivatives(store, tmp_path):
    torchrun(2, "-m", "tests.launch.forces", f"store={store}", f"run={tmp_path / 'run'}", "backend=torch")
