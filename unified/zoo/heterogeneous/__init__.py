"""Channels that range over relations, or over chains of them."""

from unified.zoo.heterogeneous import paths, relations

ARCHITECTURES = [*relations.ARCHITECTURES, *paths.ARCHITECTURES]
