"""The layer equation: its seven slots, the architectures that fill them, and the graph kernels beneath."""

from unified.config import ModelConfig, Stage, Tower
from unified.errors import LayerError
from unified.features import CategoryEmbeddings
from unified.graph import Graph, Schema
from unified.graph.adjacency import Adjacency
from unified.graph.convert import as_graph, mark_degrees
from unified.graph.losses import add_loss, collect_losses
from unified.graph.reduction import GlobalReduction
from unified.layer import UnifiedLayer
from unified.model import Model
from unified.operations.pooling import COARSENINGS, Coarsened, Coarsening
from unified.operations.rewiring import REWIRINGS, Rewiring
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
from unified.slots.propagation.bases import BASES, COEFFICIENT_RULES, Basis, CoefficientRule
from unified.slots.propagation.feature_maps import FEATURE_MAPS, FeatureMap
from unified.slots.propagation.pair_terms import PAIR_TERMS, PairTerm
from unified.slots.registry import filling
from unified.slots.state import StateParts
from unified.slots.update import Update
from unified.slots.update.before_mix import BEFORE_MIX, BeforeMix
from unified.spec import LayerSpec
from unified.zoo import ZOO

__all__ = [
    "BASES",
    "BEFORE_MIX",
    "COARSENINGS",
    "COEFFICIENT_RULES",
    "FEATURE_MAPS",
    "PAIR_TERMS",
    "REWIRINGS",
    "ZOO",
    "Adjacency",
    "Attending",
    "Basis",
    "BeforeMix",
    "CategoryEmbeddings",
    "Channels",
    "Coarsened",
    "Coarsening",
    "CoefficientRule",
    "Destinations",
    "Domain",
    "EdgeMessage",
    "Ego",
    "FeatureMap",
    "GlobalReduction",
    "Graph",
    "IncomingEdges",
    "LayerError",
    "LayerSpec",
    "Local",
    "Message",
    "Mix",
    "Model",
    "ModelConfig",
    "PairTerm",
    "Propagation",
    "Rewiring",
    "Schema",
    "Score",
    "Shape",
    "Stage",
    "StateParts",
    "Tower",
    "UnifiedLayer",
    "Update",
    "Weights",
    "add_loss",
    "as_graph",
    "collect_losses",
    "filling",
    "mark_degrees",
    "unplanned",
]
