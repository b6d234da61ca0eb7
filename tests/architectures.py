"""Chooses the architectures that a test of the whole catalogue runs on.

`make test` takes those in `CORE`, and `make test-catalogue` takes all. UGNN_ARCHITECTURES=gat,gcn narrows either.
"""

import os
from functools import cache

import pytest

from unified import ZOO
from unified.catalogue import describe

CORE = {
    *("gcn", "sage", "gin", "pna", "ggnn", "h2gcn"),
    *("gat", "unimp", "egat"),
    *("chebnet", "gprgnn", "magnet"),
    *("sgformer", "polynormer", "nodeformer", "exphormer", "graphormer"),
    *("rgcn", "hgt", "han"),
    *("hgnn", "ppgn", "cin"),
    *("schnet", "painn", "dimenet"),
}
"""Between them they have every family, and each way in which a model can be put together and run."""

_ONLY = os.environ.get("UGNN_ARCHITECTURES", "").split(",")
NAMES = [name for name in ZOO if _ONLY == [""] or name in _ONLY or ZOO[name].family in _ONLY]
traits = cache(describe)


def takes_blocks(name):
    return "blocks" in traits(name)["runs_on"]


def each_architecture(condition=lambda name: True, always=False):
    """Gives a test the parameter `name`. With `always`, `make test` too runs it on all that meet the condition."""
    marks = {True: [pytest.mark.architecture], False: [pytest.mark.architecture, pytest.mark.catalogue]}
    names = [pytest.param(name, marks=marks[always or name in CORE]) for name in NAMES if condition(name)]
    return pytest.mark.parametrize("name", names)
