"""How a reference is declared.

A reference is a function named after its architecture. It takes our module's `Weights` and a `Sample`, and computes the
module's result without any code of ours: an oracle calls a library, and a transcription uses dense matrices and loops.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from tests.jobs import ROOT
from tests.unified.samples import WIDTH

ORACLE_PACKAGES = ROOT / "build" / "oracles"
"""Where `make test-oracles` installs the packages of tests/oracles.txt, without what they require."""


@dataclass(frozen=True)
class Reference:
    compute: Callable
    is_oracle: bool
    of: str = "layer"
    """`layer`: one layer, whose H0 is its input with the columns reversed. `model`: a whole model's embeddings."""
    settings: dict = field(default_factory=dict)
    """Keys of `model`. Unless they say otherwise, a model has two layers."""
    width: int = WIDTH
    """Of the sample's features."""
    loops: bool = True
    """Whether the sample has self-loops."""
    std: float | None = None
    """Of the random weights."""
    adapt: Callable = lambda given: given
    """Changes the sample, if the reference is not defined on all of it."""
    prepare: Callable = lambda module: None
    """Changes our module's random weights, if the reference ties or bounds some of them."""
    finish: Callable = lambda ours: ours
    """What the reference does after the point at which our embedding ends."""
    package: str | None = None
    """The oracle's package, if it may be missing. Any but `dgl` is one of tests/oracles.txt."""


REFERENCES = {}


def _register(is_oracle, **options):
    def register(function):
        name = function.__name__.strip("_")
        assert name not in REFERENCES, name
        REFERENCES[name] = Reference(function, is_oracle, **options)
        return function

    return register


oracle = partial(_register, True)
transcription = partial(_register, False)


def import_oracle(name):
    """Imports one module of tests/oracles.txt. Its packages' `__init__` files, which import far more, are not run."""
    if str(ORACLE_PACKAGES) not in sys.path:
        sys.path.append(str(ORACLE_PACKAGES))
    parts = name.split(".")
    for package in (".".join(parts[:count]) for count in range(1, len(parts))):
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(name)
