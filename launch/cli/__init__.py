"""The `ugnn` command. Importing this package does not import torch, so that the help comes at once."""

from launch.cli.dispatch import main

__all__ = ["main"]
