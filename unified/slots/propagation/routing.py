"""Shares each neighbour out among the channels, by its agreement with what they have gathered."""

from torch import Tensor, nn

from unified import ops
from unified.slots.filling import IncomingEdges, Shape
from unified.slots.propagation.base import Propagation, Weights
from unified.slots.registry import Count, Length, filling

_LEAST_LENGTH = 1e-6


@filling("propagation", "routing")
class Routing(Propagation):
    """c_ik = unit(z_ik + sum of p_jk z_jk), where p_j is the softmax over k of z_jk . c_ik / tau, `iterations` times.

    z is each channel's message at unit length, and c starts as the node's own z.
    """

    divisible = mixes_columns = True

    def __init__(self, shape: Shape, *, iterations: Count = 3, tau: Length = 1.0) -> None:
        super().__init__(shape)
        self.iterations = iterations
        self.tau = tau

    def propagate(self, incoming: IncomingEdges, values: Tensor) -> Tensor:
        edges = incoming.edges
        factors = nn.functional.normalize(values, dim=2, eps=_LEAST_LENGTH)
        centres = own = factors[: edges.num_dst]
        for _ in range(self.iterations):
            shares = (ops.edge_dot(edges, factors, centres) / self.tau).softmax(1)
            gathered = Weights(shares, unbiased=True).apply(edges, factors)
            centres = nn.functional.normalize(own + gathered, dim=2, eps=_LEAST_LENGTH)
        return centres
