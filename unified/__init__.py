"""The layer equation: its seven slots, the architectures that fill them, and the graph kernels beneath."""

from unified.errors import LayerError
from unified.graph import Adjacency, Graph, Population
from unified.layer import UnifiedLayer
from unified.model import Model, ModelConfig
from unified.spec import LayerSpec
from unified.zoo import ZOO

__all__ = [
    "ZOO",
    "Adjacency",
    "Graph",
    "LayerError",
    "LayerSpec",
    "Model",
    "ModelConfig",
    "Population",
    "UnifiedLayer",
]
