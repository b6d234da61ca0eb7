"""Proposes a `data` section for a folder of tables, from their names and first rows, with a note on each guess.

A build guesses columns too, in `columns` and `keys`. This adds what only a config that its user reads may risk.
"""

from dataclasses import dataclass, field

import pyarrow as pa

from partition.config import DataConfig, EdgeTableConfig
from partition.errors import DataError
from partition.files.location import Location
from partition.ingest.layout import list_split_files, open_folder
from partition.ingest.names import (
    list_id_names,
    split_of_file,
    split_words,
)
from partition.ingest.ogb import is_ogb
from partition.ingest.proposal.columns import (
    propose_ends,
    propose_features,
    propose_id,
    propose_label,
    propose_time,
    propose_types,
)
from partition.ingest.proposal.roles import guess_role_by_name, holds_edges, open_tables
from partition.ingest.proposal.table import LABEL_WORDS, Guess
from partition.ingest.sources import DEFAULT_RELATION, Source
from partition.ingest.tables import fold_name


@dataclass
class Proposal:
    """The guesses for all the tables of a folder."""

    tables: list[Guess]
    as_it_is: bool
    """Whether `data.dir` reads the folder as well as the tables' keys would."""
    notes: list[str] = field(default_factory=list)


def propose(url: str, data: DataConfig) -> Proposal:
    """Guesses how to read the folder at `url`. `data` has the keys that the user gave for every table."""
    folder = open_folder(url)
    if is_ogb(folder):
        return Proposal([], True)
    if _is_split_edge_list(folder, data):
        return Proposal([], True, ["The train, valid and test files are one table of edges, and give its split."])
    tables, notes = open_tables(folder, url, data)
    edges = [table for table in tables if table.role == "edges"]
    if not edges:
        raise DataError("; ".join([f"found no edge table in {folder}, with columns such as src and dst", *notes]))
    ends = pa.array(sorted({node for table in edges for node in propose_ends(table)}), pa.large_string())
    for table in tables:
        if table.role != "edges":
            propose_id(table, ends)
            propose_label(table)
    notes += _leave_out_label_files(tables)
    ids = {table.name: _list_names_of_ids(table) for table in tables if table.role == "nodes"}
    for table in tables:
        propose_time(table)
        propose_features(table, {name for ntype, names in ids.items() if ntype != table.name for name in names})
    for table in edges:
        propose_types(table, ids)
    laid_out = all(table.laid_out for table in tables)
    as_it_is = laid_out and all(table.keys.keys() <= {"path", "src_type", "dst_type"} for table in tables)
    if len({(table.role, table.name) for table in tables}) < len(tables):
        if not laid_out:
            raise DataError(f"two tables in {folder} have the same name before the dot; rename or remove one")
        as_it_is = True  # `data.edges` holds a name once.
        notes.append("Relations share a name, so `ugnn partition` is left to guess the columns.")
    return Proposal(tables, as_it_is, notes)


def _is_split_edge_list(folder: Location, data: DataConfig) -> bool:
    files = list_split_files(folder)
    if not files or any(guess_role_by_name(file.name, "").role == "edges" for file in folder.entries()):
        return False
    training = next(file for file in files if split_of_file(file.name) == "train")
    source = Source.open(f"data.edges.{DEFAULT_RELATION}", data.with_defaults(EdgeTableConfig()), training)
    return bool(source.tables) and holds_edges(training, source, is_unclear=False)


def _leave_out_label_files(tables: list[Guess]) -> list[str]:
    """Removes files of labels beside a node table, which are no node types. Returns a note on each."""
    nodes = [table for table in tables if table.role == "nodes"]
    files = [table for table in nodes if not table.laid_out and set(split_words(table.name)) & LABEL_WORDS]
    if len(files) == len(nodes):
        return []
    for table in files:
        tables.remove(table)
    return [f"{table.keys['path']} is left out: to learn its labels, join them to the node table" for table in files]


def _list_names_of_ids(nodes: Guess) -> list[str]:
    id_column = nodes.keys.get("id")
    return [*list_id_names(nodes.name), *([fold_name(id_column)] if isinstance(id_column, str) else [])]
