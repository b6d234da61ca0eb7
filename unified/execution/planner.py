"""The planner. It reads the fillings' declarations and the sizes at hand, and nothing else, and chooses how to compute.

Where the mix only adds or lays side by side, and a message is a matrix, a layer is a sum of matrix products. Then the
sums over edges come first if that is cheaper, those of one type's rows are one call, and the products, the ego term,
the activation and dropout are another. Any other layer goes a slot at a time, in the order that `Group` chooses.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from unified.execution.batching import Summed, can_batch, summed_together
from unified.graph.pieces import current_piece
from unified.ops.affine import Product, affine
from unified.ops.rows import Rows
from unified.ops.switches import planning
from unified.slots.ego import Ego
from unified.slots.filling import Destinations, IncomingEdges
from unified.slots.group import Group, aggregates_first, commutes
from unified.slots.mix import Mix
from unified.slots.propagation import Local, Propagation, Weights
from unified.slots.update import Update

_Sum = tuple[IncomingEdges, Propagation, Weights]


def is_sum_of_products(groups: Sequence[Group], mix: Mix) -> bool:
    """The pieces of a hub must all make the same calls, whatever their sizes, so they are never planned."""
    return planning() and not current_piece() and any(_multiplies(group, mix) for group in groups)


def _multiplies(group: Group, mix: Mix) -> bool:
    operator, message, count = group.propagation, group.message, group.channels.count
    weighs = isinstance(operator, Local) and type(operator).propagate is Local.propagate and not operator.relational
    if not (weighs and mix.additive and message.channels == count and (count == 1 or mix.additive == "beside")):
        return False
    return commutes(operator, message) or (operator.defers and message.has_matrix)


def sum_of_products(destinations: Destinations, groups: Sequence[Group], mix: Mix, ego: Ego, update: Update) -> Tensor:
    """The layer's result."""
    terms, sums = _Terms(destinations), defaultdict[int, list[_Sum]](list)
    for group in groups:
        if not (_multiplies(group, mix) and (links := group.links(destinations))):
            terms.addends.append(mix([group.contributions(destinations, False)], destinations))
            continue
        for incoming, operator in links:
            assert isinstance(operator, Local)
            if not aggregates_first(incoming, 1 if operator.fixed else incoming.message.channels):
                terms.addends.append(
                    operator.scaled(operator.propagate(incoming, incoming.message(incoming))).flatten(1)
                )
            elif not operator.fixed:
                matrix = incoming.message.matrix(incoming)
                heard = operator.propagate(replace(incoming, deferred=matrix), incoming.src[:, None])
                terms.products.append(Product(heard if heard.shape[1] > 1 else heard[:, 0], operator.scaled(matrix)))
            else:
                sums[incoming.src_type].append((incoming, operator, operator.weigh(incoming, _states(incoming))))
    for own in sums.values():
        terms.add_sums(own, ego.width > 0)
    if update.closing is None:
        return update(ego(destinations), affine(terms.products, terms.addends))
    if ego.matrix is not None:
        terms.products.append(Product(destinations.h, ego.matrix))
    elif ego.width:
        terms.addends.append(ego(destinations))
    return update.closing.of_terms(terms.products, terms.addends)


def _states(incoming: IncomingEdges) -> Any:
    """As the messages of one channel. Stored rows stay where they lie."""
    return incoming.source if isinstance(incoming.source, Rows) else incoming.src[:, None]


@dataclass
class _Terms:
    destinations: Destinations
    products: list[Product] = field(default_factory=list)
    addends: list[Tensor] = field(default_factory=list)
    _scattered: Tensor | None = None
    """The addend that holds the relations which reach few destinations."""

    def add_sums(self, sums: list[_Sum], keeps: bool) -> None:
        """Over relations from one type. If the layer `keeps` its destinations' states, they are read along."""
        destinations, source, batched = self.destinations, sums[0][0].source, [own for own in sums if can_batch(own[2])]
        leading = (
            len(destinations)
            if keeps and source is destinations.states[destinations.ntype] and len(source) > len(destinations)
            else 0
        )
        batched = batched if len(batched) + bool(leading) > 1 else []
        for incoming, operator, weights in sums:
            if not (batched and can_batch(weights)):
                self._add(incoming, operator, Summed(weights.apply(incoming.edges, _states(incoming)).flatten(1), None))
        if not batched:
            return
        *results, copy = summed_together(
            source, [(incoming.edges, weights) for incoming, _, weights in batched], leading
        )
        if leading:
            destinations.h = copy.x
        for (incoming, operator, _), summed in zip(batched, results, strict=True):
            self._add(incoming, operator, summed)

    def _add(self, incoming: IncomingEdges, operator: Propagation, summed: Summed) -> None:
        message = incoming.message
        if message.has_matrix and summed.rows is None:
            self.products.append(Product(summed.x, operator.scaled(message.matrix(incoming))))
            return
        sent = operator.scaled(message.transform(summed.x, incoming)).flatten(1)
        if summed.rows is None:
            self.addends.append(sent)
            return
        if self._scattered is None:
            self.addends.append(sent.new_zeros(len(self.destinations), sent.shape[1]))
            self._scattered = self.addends[-1]
        self._scattered.index_add_(0, summed.rows, sent)
