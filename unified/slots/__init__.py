"""The fillings, one module for each slot. Importing this package registers them."""

from unified.slots import channels, domain, ego, kernelized, message, mix, propagation, update

__all__ = ["channels", "domain", "ego", "kernelized", "message", "mix", "propagation", "update"]
