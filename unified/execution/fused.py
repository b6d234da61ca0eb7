"""Computes a layer as a sum of matrix products, which it is if its mix is additive and its messages are matrices.

The sums over edges then come first if that is cheaper, and those that read one node type are one call. The products,
the ego term, the activation and dropout are another.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from unified.execution.batching import Summed, can_batch, sum_together
from unified.execution.ordering import commutes, compute_contributions, states_as_messages, summing_first_is_cheaper
from unified.graph.pieces import current_piece
from unified.ops.affine import Product, affine
from unified.ops.switches import planning
from unified.slots.ego import Ego
from unified.slots.filling import Destinations, IncomingEdges
from unified.slots.group import Group
from unified.slots.mix import Mix
from unified.slots.propagation import Local, Weights
from unified.slots.update import Update

_WeightedSum = tuple[IncomingEdges, Weights]


def is_sum_of_products(groups: Sequence[Group], mix: Mix) -> bool:
    """The pieces of a hub must all make the same calls, whatever their sizes, so they are never fused."""
    return planning() and not current_piece() and any(_is_product(group, mix) for group in groups)


def _is_product(group: Group, mix: Mix) -> bool:
    """Whether the group adds to the mix a weighted sum of states, times a matrix."""
    propagation = group.propagation
    message = group.message
    count = group.channels.count
    if not isinstance(propagation, Local) or type(propagation).propagate is not Local.propagate:
        return False
    if propagation.relational or message.channels != count:
        return False
    if not mix.additive or (count > 1 and mix.additive != "beside"):
        return False
    return commutes(propagation, message) or (propagation.defers and message.has_matrix)


def compute_sum_of_products(
    destinations: Destinations, groups: Sequence[Group], mix: Mix, ego: Ego, update: Update
) -> Tensor:
    """Returns the layer's result for these destinations."""
    terms = _Terms(destinations)
    sums_by_source_type = defaultdict[int, list[_WeightedSum]](list)
    for group in groups:
        relations = group.relations_into(destinations) if _is_product(group, mix) else []
        if not relations:
            terms.addends.append(mix([compute_contributions(group, destinations)], destinations))
        for incoming in relations:
            propagation = incoming.propagation
            if not summing_first_is_cheaper(incoming, 1 if propagation.fixed else incoming.message.channels):
                terms.add_sent_first(incoming)
            elif not propagation.fixed:
                terms.add_deferred(incoming)
            else:
                weights = propagation.weigh(incoming, states_as_messages(incoming))
                sums_by_source_type[incoming.src_type].append((incoming, weights))
    for sums in sums_by_source_type.values():
        terms.add_sums(sums, reads_ego=ego.width > 0)
    if update.closing is None:
        return update.apply_at(destinations, ego(destinations), affine(terms.products, terms.addends))
    if ego.matrix is not None:
        terms.products.append(Product(destinations.h, ego.matrix))
    elif ego.width:
        terms.addends.append(ego(destinations))
    return update.closing.of_terms(terms.products, terms.addends)


@dataclass
class _Terms:
    """What is to be added up: matrix products that are still to be taken, and finished addends."""

    destinations: Destinations
    products: list[Product] = field(default_factory=list)
    addends: list[Tensor] = field(default_factory=list)
    _scattered: Tensor | None = None
    """The addend that holds the relations which reach few destinations."""

    def add_sent_first(self, incoming: IncomingEdges) -> None:
        """Adds P Psi(H), as it is written."""
        propagated = incoming.propagation.propagate(incoming, incoming.message(incoming))
        self.addends.append(incoming.propagation.scaled(propagated).flatten(1))

    def add_deferred(self, incoming: IncomingEdges) -> None:
        """Adds (P H) W, for a P that depends on the states but can do without the messages."""
        matrix = incoming.message.matrix(incoming)
        summed = incoming.propagation.propagate(replace(incoming, deferred=matrix), incoming.src[:, None])
        rows = summed if summed.shape[1] > 1 else summed[:, 0]
        self.products.append(Product(rows, incoming.propagation.scaled(matrix)))

    def add_sums(self, sums: list[_WeightedSum], reads_ego: bool) -> None:
        """Adds (P H) W for fixed relations from one node type. The destinations' own states may be read along."""
        destinations = self.destinations
        source = sums[0][0].source
        # Rows that lie in the store have no gradient to gather, and are copied faster by themselves.
        reads_along = reads_ego and source is destinations.states[destinations.ntype] and isinstance(source, Tensor)
        num_copied = len(destinations) if reads_along and len(source) > len(destinations) else 0
        batched = [(incoming, weights) for incoming, weights in sums if can_batch(weights)]
        if len(batched) + bool(num_copied) <= 1:
            batched = []
        for incoming, weights in sums:
            if not (batched and can_batch(weights)):
                summed = weights.apply(incoming.edges, states_as_messages(incoming))
                self._add_summed(incoming, Summed(summed.flatten(1), None))
        if not batched:
            return
        *results, copied = sum_together(source, [(incoming.edges, w) for incoming, w in batched], num_copied)
        if num_copied:
            destinations.h = copied.x
        for (incoming, _), result in zip(batched, results, strict=True):
            self._add_summed(incoming, result)

    def _add_summed(self, incoming: IncomingEdges, summed: Summed) -> None:
        message = incoming.message
        if message.has_matrix and summed.rows is None:
            self.products.append(Product(summed.x, incoming.propagation.scaled(message.matrix(incoming))))
            return
        sent = incoming.propagation.scaled(message.transform(summed.x, incoming)).flatten(1)
        if summed.rows is None:
            self.addends.append(sent)
            return
        if self._scattered is None:
            self._scattered = sent.new_zeros(len(self.destinations), sent.shape[1])
            self.addends.append(self._scattered)
        self._scattered.index_add_(0, summed.rows, sent)
