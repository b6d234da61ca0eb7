"""The fillings, by slot. Importing this package registers them."""

from unified.slots import channels, domain, ego, message, mix, propagation, update

__all__ = ["channels", "domain", "ego", "message", "mix", "propagation", "update"]
