"""Foreign keys. Each becomes a relation from its table's rows to the rows that they point to."""

import logging
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.config import DataConfig
from partition.errors import DataError
from partition.external.workspace import Workspace
from partition.graph import Edges, EdgeType, ForeignKey, Graph
from partition.ingest.agreement import find_first
from partition.ingest.arrow import to_mask
from partition.ingest.cells import DOUBTFUL_ID, Cells
from partition.ingest.directory import IdTable
from partition.ingest.ids import list_id_spans
from partition.ingest.sets import Membership

log = logging.getLogger(__name__)

LINK = "links:"
"""The field of a foreign key is called this, and then its column."""


@dataclass
class Keys:
    """A batch of one foreign key, without its nulls."""

    is_filled: np.ndarray
    """Which rows of the batch have a key."""
    ids: pa.Array
    """Their keys, as text, in which 7 and "7" are one id."""


def read_keys(cells: Cells) -> Keys:
    """Reads a batch of a foreign key. A cell with no value points to nothing."""
    is_filled = ~to_mask(cells.find_missing_ids(doubtful=False))
    ids = cells.select(is_filled).to_ids() if is_filled.any() else pa.nulls(0)
    return Keys(is_filled, ids.cast(pa.large_string()))


def build_link_relations(
    work: Workspace, graph: Graph, id_tables: dict[str, IdTable], membership: Membership | None, data: DataConfig
) -> list[Edges]:
    """Returns a relation for each foreign key, named for its column, with the edges of this rank's rows. Collective."""
    links = []
    for ntype, nodes in graph.nodes.items():
        for key in nodes.foreign_keys:
            link = _look_keys_up(work, ntype, nodes.bounds[work.team.rank], key, id_tables[key.target], data)
            links.append(link)
            if membership:
                for span in work.spans(len(link.src), 32):
                    ends = {"src": link.src.read(*span), "dst": link.dst.read(*span)}
                    membership.check({"src": ntype, "dst": key.target}, ends, f"the column {key.column!r}")
                membership.refuse_crossing()
    return links


def _look_keys_up(
    work: Workspace, ntype: str, first_number: int, key: ForeignKey, targets: IdTable, data: DataConfig
) -> Edges:
    """`first_number` is that of this rank's first node."""
    team = work.team
    relation = Edges(
        src_type=ntype,
        dst_type=key.target,
        relations=[EdgeType(name=key.column)],
        src=work.spill("i4"),
        dst=work.spill("i4"),
    )
    all_ids = key.ids.mapped()
    null_words = pa.array([] if data.verbatim else DOUBTFUL_ID, pa.large_string())
    num_dangling = 0
    example = None
    for span in team.in_step(list_id_spans(work, key.ids)):
        first, last = span or (0, 0)
        ids = all_ids[first:last]
        dst = targets.find(ids)
        is_found = dst >= 0
        relation.src.append(key.rows.read(first, last)[is_found] + first_number)
        relation.dst.append(dst[is_found])
        unknown = ids.filter(~is_found)
        dangling = unknown.filter(pc.invert(pc.is_in(unknown, null_words)))  # `NA` is null, unless it is an id.
        if len(dangling) and not num_dangling:
            example = dangling[0].as_py()
        num_dangling += len(dangling)
    if num_dangling := team.sum(num_dangling):
        num_keys = team.sum(len(all_ids))
        example = find_first(team, example)
        message = (
            f"data.nodes.{ntype}.links: {num_dangling:,} of the {num_keys:,} keys in the column {key.column!r} "
            f"{'is' if num_dangling == 1 else 'are'} not among the {key.target!r} ids, such as {example!r:.80}"
        )
        if data.dangling == "error":
            raise DataError(
                f"{message}; data.dangling=drop keeps such rows without that edge, and `missing` lists spellings of "
                '"no value"'
            )
        log.warning(f"{message}; their rows are kept without that edge")
    return relation
