"""The layer equation: its seven slots, the architectures that fill them, and the graph kernels beneath."""

from unified.errors import LayerError
from unified.graph import Graph, Schema
from unified.graph.adjacency import Adjacency
from unified.graph.convert import as_graph, mark_degrees
from unified.graph.reduction import Population
from unified.layer import UnifiedLayer
from unified.model import Model, ModelConfig
from unified.ops.score import Score
from unified.ops.switches import unplanned
from unified.slots.channels import Channels
from unified.slots.domain import Domain
from unified.slots.ego import Ego
from unified.slots.filling import Destinations, IncomingEdges, Shape
from unified.slots.message import EdgeMessage, Message
from unified.slots.mix import Mix
from unified.slots.propagation import Local, Propagation, Weights
from unified.slots.propagation.attention import Attending
from unified.slots.registry import filling
from unified.slots.update import Update
from unified.spec import LayerSpec
from unified.zoo import ZOO

__all__ = [
    "ZOO",
    "Adjacency",
    "Attending",
    "Channels",
    "Destinations",
    "Domain",
    "EdgeMessage",
    "Ego",
    "Graph",
    "IncomingEdges",
    "LayerError",
    "LayerSpec",
    "Local",
    "Message",
    "Mix",
    "Model",
    "ModelConfig",
    "Population",
    "Propagation",
    "Schema",
    "Score",
    "Shape",
    "UnifiedLayer",
    "Update",
    "Weights",
    "as_graph",
    "filling",
    "mark_degrees",
    "unplanned",
]
