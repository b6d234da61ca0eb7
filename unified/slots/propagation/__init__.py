"""P: where information goes."""

from unified.slots.propagation import attention, dense, fixed, higher_order, kernelized, polynomial, pooling, typed
from unified.slots.propagation.base import Local, Propagation, Weights

__all__ = [
    "Local",
    "Propagation",
    "Weights",
    "attention",
    "dense",
    "fixed",
    "higher_order",
    "kernelized",
    "polynomial",
    "pooling",
    "typed",
]
