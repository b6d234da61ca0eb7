"""Updates of the message-passing families."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from unified.ops.affine import Product, affine, linear
from unified.slots.bundled import CopiesByRun
from unified.slots.filling import ANY_LAYOUT, Shape
from unified.slots.maps import FUNCTIONS, Function, glorot
from unified.slots.registry import Count, Length, filling
from unified.slots.update.base import Closing, Norm, Update, added, between_layers, require_kept, require_mixed


@filling("update", "sum")
class Sum(Update):
    """ego + mixed, at whatever width they have."""

    linear = True
    layouts = ANY_LAYOUT
    adds_ego = True

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        require_kept(shape, shape.mixed, "sum", optional=True)
        self.width = shape.mixed

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        return added(ego, mixed)


@filling("update", "activation")
class Activation(Update):
    """dropout(function(norm(ego + mixed + b))). Unless `always`, a model's last layer has no function or dropout."""

    adds_ego = takes_bundles = True

    def __init__(self, shape: Shape, *, function: Function = "relu", norm: Norm = "none", always: bool = False) -> None:
        require_kept(shape, shape.mixed, "activation", optional=True)
        require_mixed(shape, shape.width, "activation")
        super().__init__(shape)
        self.outer = Closing(shape.width, function, norm, shape.dropout, shape.last and not always)

    @property
    def closing(self) -> Closing:
        return self.outer

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        return self.outer(ego, mixed)

    def forward_by_type(self, updates: CopiesByRun, ego: Tensor | None, mixed: Tensor) -> Tensor:
        return self.outer.of_terms_by_run(updates.parts("outer"), [mixed] if ego is None else [mixed, ego])


@filling("update", "linear")
class Linear(Update):
    """`activation` of ego + W mixed or, with `of_sum`, of W (ego + mixed)."""

    def __init__(
        self,
        shape: Shape,
        *,
        function: Function = "relu",
        norm: Norm = "none",
        of_sum: bool = False,
        always: bool = False,
    ) -> None:
        super().__init__(shape)
        require_kept(shape, shape.mixed if of_sum else shape.width, "linear", optional=True)
        self.map = glorot(shape.mixed, shape.width)
        self.adds_ego = of_sum
        self.outer = Closing(shape.width, function, norm, shape.dropout, shape.last and not always)

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        if self.adds_ego or ego is None:
            return self.outer.of_terms([Product(added(ego, mixed), self.map.weight)])
        return self.outer.of_terms([Product(mixed, self.map.weight)], [ego])


@filling("update", "mlp")
class MLP(Update):
    """Two linear maps, each followed by `activation`, of the `sum` or the `concat` of ego and mixed.

    With `join: residual` it is ego + MLP(mixed), and nothing follows. The norm is that of the first map.
    """

    def __init__(
        self,
        shape: Shape,
        *,
        function: Function = "relu",
        norm: Norm = "none",
        join: Literal["sum", "concat", "residual"] = "sum",
        expansion: Count = 1,
    ) -> None:
        super().__init__(shape)
        require_kept(
            shape, {"sum": shape.mixed, "concat": shape.kept, "residual": shape.width}[join], "mlp", optional=True
        )
        self.join = join
        self.adds_ego = join == "sum"
        hidden = expansion * shape.width
        self.first = glorot(shape.mixed + shape.kept * (join == "concat"), hidden)
        self.second = glorot(hidden, shape.width)
        self.inner = Closing(hidden, function, norm)
        self.outer = Closing(shape.width, "none" if join == "residual" else function, "none", shape.dropout, shape.last)

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        if ego is not None and self.join != "residual":
            mixed = ego + mixed if self.join == "sum" else torch.cat([ego, mixed], 1)
            ego = None
        hidden = self.inner.of_terms([Product(mixed, self.first.weight)])
        return added(ego, self.outer.of_terms([Product(hidden, self.second.weight)]))


@filling("update", "bi_interaction")
class BiInteraction(Update):
    """dropout(leaky_relu(W1 (ego + mixed) + W2 (ego * mixed))), with a slope of 0.2. The last layer has no dropout.

    With `apart`, each of the two terms has its own leaky_relu.
    """

    def __init__(self, shape: Shape, *, apart: bool = False) -> None:
        super().__init__(shape)
        require_kept(shape, shape.mixed, "bi_interaction")
        self.apart = apart
        self.of_sum = glorot(shape.mixed, shape.width)
        self.of_product = glorot(shape.mixed, shape.width)
        self.dropout = between_layers(shape)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        products = [Product(ego + mixed, self.of_sum.weight), Product(ego * mixed, self.of_product.weight)]
        if not self.apart:
            return self.dropout(nn.functional.leaky_relu(affine(products), 0.2))
        of_sum, of_product = (nn.functional.leaky_relu(affine([product]), 0.2) for product in products)
        return self.dropout(of_sum + of_product)


@filling("update", "gru")
class GRU(Update):
    """A gated recurrent unit, with the mixed message as its input and the ego term as its state; then `function`."""

    def __init__(self, shape: Shape, *, function: Function = "none") -> None:
        super().__init__(shape)
        require_kept(shape, shape.width, "gru")
        self.cell = nn.GRUCell(shape.mixed, shape.width)
        self.function = FUNCTIONS[function]()
        self.dropout = between_layers(shape)

    def forward(self, ego: Tensor, mixed: Tensor) -> Tensor:
        cell = self.cell
        if not mixed.is_cpu:
            return self.dropout(self.function(cell(mixed, ego)))
        # The same cell on our fused products. Its weights hold the two gates' rows, and then the candidate's.
        input_gates, input_candidate = cell.weight_ih.split(2 * self.width)
        state_gates, state_candidate = cell.weight_hh.split(2 * self.width)
        input_gate_bias, input_bias = cell.bias_ih.split(2 * self.width)
        state_gate_bias, state_bias = cell.bias_hh.split(2 * self.width)
        gates = affine([Product(mixed, input_gates), Product(ego, state_gates)], (), input_gate_bias + state_gate_bias)
        reset, keep = gates.sigmoid().chunk(2, 1)
        remembered = reset * linear(ego, state_candidate, state_bias)
        candidate = affine([Product(mixed, input_candidate)], [remembered], input_bias).tanh()
        return self.dropout(self.function(torch.addcmul(candidate, keep, ego - candidate)))


@filling("update", "identity_mapping")
class IdentityMapping(Update):
    """relu((ego + mixed) ((1 - beta) I + beta W)) with beta = log(theta / layer + 1), then dropout; in every layer."""

    adds_ego = True

    def __init__(self, shape: Shape, *, theta: Length = 0.5) -> None:
        super().__init__(shape)
        require_kept(shape, shape.mixed, "identity_mapping", optional=True)
        require_mixed(shape, shape.width, "identity_mapping")
        self.beta = math.log(theta / (shape.depth + 1) + 1)
        self.map = glorot(shape.width, shape.width)
        self.rate = shape.dropout

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        weight = self.beta * self.map.weight + (1 - self.beta) * self.map.weight.new_ones(self.width).diag()
        return affine([Product(added(ego, mixed), weight)], function="relu", rate=self.rate * self.training)


@filling("update", "complex_relu")
class ComplexReLU(Update):
    """Adds a real bias to both parts of a complex state, and keeps the entries whose real part is not negative."""

    requires = {"message": "complex_values", "mix": "column_by_column"}

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        require_kept(shape, shape.mixed, "complex_relu", optional=True)
        self.bias = nn.Parameter(torch.zeros(shape.width // 2))
        self.dropout = between_layers(shape)

    def forward(self, ego: Tensor | None, mixed: Tensor) -> Tensor:
        parts = added(ego, mixed).unflatten(1, (2, len(self.bias))) + self.bias
        return self.dropout((parts * (parts[:, :1] >= 0)).flatten(1))
