"""X: what the rows are."""

from unified.slots.domain import complexes, lifted, nodes
from unified.slots.domain.nodes import Domain

__all__ = ["Domain", "complexes", "lifted", "nodes"]
