import pytest

from launch.training.job import train
from tests.jobs import config


@pytest.fixture
def fit(tmp_path, ranks):
    """Trains with default settings and these arguments, and returns the run's folder."""

    def fit(store, arguments="", name="run"):
        basics = f"store={store} run={tmp_path / name} device=cpu train.epochs=20 train.tensorboard=false"
        train(config(*basics.split(), *arguments.split()), ranks)
        return tmp_path / name

    return fit
