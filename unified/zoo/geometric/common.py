"""What the geometric entries share."""

from functools import partial

from unified.zoo.entry import entry

geometric = partial(entry, "geometric", suits="graphs")

SMOOTH = {"dropout": 0.0, "encoder": "linear"}
"""Models of energies have no dropout, and start from an embedding of each atom's element."""
