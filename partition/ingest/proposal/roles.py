"""Opens the files of a folder or the tables of a database, and guesses which hold nodes, edges or graphs."""

import posixpath
import re
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import pyarrow as pa

from partition.config import DataConfig, EdgeTableConfig, GraphTableConfig, NodeTableConfig
from partition.errors import DataError
from partition.files.location import Location
from partition.ingest.dialects import UnclearHeaderError
from partition.ingest.keys import could_be_ids, holds_triples
from partition.ingest.layout import LAYOUT
from partition.ingest.names import (
    ENDS,
    LABEL_NAMES,
    abridge,
    is_id_name,
    is_index_name,
    list_id_names,
    split_words,
)
from partition.ingest.proposal.table import LABEL_WORDS, Guess
from partition.ingest.proposal.values import MOST_ROWS
from partition.ingest.sample import as_numbers, read_sample
from partition.ingest.sources import DEFAULT_RELATION, DEFAULT_TYPE, Source
from partition.ingest.sql import Databases, DeclaredKey
from partition.ingest.tables import fold_name
from partition.ingest.text import ShortRowError
from partition.store.publish import MANIFEST

_NO_TABLE = re.compile(r"(?i)^[._]|^(readme|licen[cs]e)|\.(md|rst|ya?ml|toml|py|ipynb|sh|pdf|png|jpe?g|log)$")
_SURELY_A_TABLE = re.compile(r"(?i)\.(csv|tsv|parquet|arrow|feather|jsonl)($|\.)")
_EDGE_WORDS = {"edge", "edges", "edgelist", "link", "links", "linklist"}
_CONFIGS = {"nodes": NodeTableConfig, "edges": EdgeTableConfig, "graphs": GraphTableConfig}
_MOST_CHECKED_BLOCKS = 128


def open_tables(folder: Location, url: str, data: DataConfig) -> tuple[list[Guess], list[str]]:
    """Opens each file that may be a table. Returns their guesses, and notes on the files left out."""
    files = [file for file in folder.entries() if not _NO_TABLE.search(file.name)]
    matches = [LAYOUT.fullmatch(file.name) for file in files]
    laid_out = {"nodes", "edges"} <= {match[1].lower() for match in matches if match}
    tables = list[Guess]()
    notes = []
    for file in files:
        is_known = bool(LAYOUT.fullmatch(file.name))
        if not is_known and (laid_out or (file / MANIFEST).exists()):
            notes.append(f"{file.name} is left out: its name is not that of nodes, edges or graphs")
            continue
        path = f"{url.rstrip('/')}/{file.name}"
        if not is_known and _holds_several_tables(file):
            inner_tables, inner_notes = open_tables(file, path, data)
            tables += inner_tables
            notes += inner_notes
            continue
        try:
            guess = _open_table(file, path, data)
        except DataError as error:
            if is_known or _SURELY_A_TABLE.search(file.name):
                raise
            notes.append(f"{file.name} is left out: {error}")
            continue
        if guess.description or is_known:
            tables.append(guess)
        else:
            notes.append(f"{file.name} is left out: it has no rows")
    return tables, notes


def _holds_several_tables(entry: Location) -> bool:
    """Tells a folder of tables from one of a table's parts, whose files have numbers or the same columns."""
    if not entry.fs.isdir(entry.path):
        return False
    files = [file for file in entry.entries() if _SURELY_A_TABLE.search(file.name) and not _NO_TABLE.search(file.name)]
    if len(files) < 2 or any(re.search(r"\d", file.name.partition(".")[0]) for file in files):
        return False
    first_rows = set()
    for file in files:
        with suppress(DataError):
            first_rows |= {tuple(table.names or []) for table in Source.open("", NodeTableConfig(), file).tables}
    return len(first_rows) > 1


def open_label_files_above(folder: Location, url: str, data: DataConfig) -> list[Guess]:
    """Opens the files beside a folder that are named for labels."""
    above = posixpath.dirname(url.rstrip("/")) if folder.name == posixpath.basename(url.rstrip("/")) else f"{url}/.."
    tables = []
    with suppress(OSError):  # The folder above may not be ours to list.
        for file in folder.parent.entries():
            if _SURELY_A_TABLE.search(file.name) and set(split_words(file.name.partition(".")[0])) & LABEL_WORDS:
                with suppress(DataError):
                    tables.append(_open_table(file, posixpath.join(above, file.name), data))
    return tables


def open_database_tables(data: DataConfig) -> tuple[list[Guess], list[DeclaredKey], list[str]]:
    """Opens the first rows of each table at `data.url`. Returns their guesses, the declared keys, and notes."""
    tables = []
    notes = []
    with Databases(most_rows=MOST_ROWS) as databases:
        database = databases.connect(str(data.url), "data")
        names = database.list_tables()
        for name in names:
            if re.search(r"^[._]|[/\\]", name):
                notes.append(f"{name} is left out: its name cannot be that of a node type")
                continue
            config = data.with_defaults(NodeTableConfig(table=name))
            source = Source.open(f"data.nodes.{name}", config, databases=databases)
            if not source.tables:
                notes.append(f"{name} is left out: it has no rows")
                continue
            table = source.tables[0]
            size = f"{'at least ' * (table.rows >= MOST_ROWS)}{table.rows:,} rows"
            guess = Guess("nodes", name, {"table": name}, source=source)
            guess.description = f"{name}: {size}. Columns: {abridge(table.names or [], 12)}."
            if has_named_ends(guess) or holds_edges(name, names, source, is_unclear=False):
                guess.set_role("edges")
            tables.append(guess)
        return tables, database.list_keys(), notes


def has_named_ends(guess: Guess) -> bool:
    """Tells whether a table is named like one of edges, or has columns such as `src` and `dst`."""
    names = set(map(fold_name, guess.source.tables[0].names or [])) if guess.source else set()
    return guess_role_by_name(guess.name, "").role == "edges" or any(set(pair) <= names for pair in ENDS)


def guess_role_by_name(name: str, path: str) -> Guess:
    """Guesses from a file's name alone whether it holds nodes, edges or graphs, and what they are called."""
    match = LAYOUT.fullmatch(name)
    if not match:
        stem = name.partition(".")[0]
        words = set(split_words(stem))
        return Guess("edges" if words & _EDGE_WORDS and not words & LABEL_WORDS else "nodes", stem, {"path": path})
    role: Any = match[1].lower()
    if role != "edges":
        return Guess(role, match[2] or DEFAULT_TYPE, {"path": path}, laid_out=True)
    triple = (match[2] or "").split("__")
    if len(triple) == 3:
        return Guess(role, triple[1], {"path": path, "src_type": triple[0], "dst_type": triple[2]}, laid_out=True)
    return Guess(role, match[2] or DEFAULT_RELATION, {"path": path}, laid_out=not match[2])


def _open_table(file: Location, path: str, data: DataConfig) -> Guess:
    guess = guess_role_by_name(file.name, path)
    siblings = [other.name for other in file.parent.entries()]
    # A first row with `driverId`, beside drivers.csv, is a header.
    id_names = [name for other in siblings for name in list_id_names(other.partition(".")[0]) if name.endswith("id")]

    def open_source(**keys: Any) -> Source:
        config = data.with_defaults(_CONFIGS[guess.role](**guess.keys, **keys))
        key = "data.graphs" if guess.role == "graphs" else f"data.{guess.role}.{guess.name}"
        return Source.open(key, config, file, known=id_names)

    def open_even_if_unclear() -> tuple[Source, bool]:
        try:
            return open_source(), False
        except UnclearHeaderError:
            source = open_source(header=True)
            names = set(map(fold_name, source.tables[0].names or [])) if source.tables else set()
            if guess.role == "nodes" and names & {*list_id_names(guess.name), "code", "name"}:
                guess.keys["header"] = True
                return source, False
            return open_source(header=False), True

    source, is_unclear = open_even_if_unclear()
    if not source.tables:
        guess.notes.append("It has no rows.")
        return guess
    if not is_unclear and _has_short_rows(source):
        guess.keys["pad_rows"] = True
        guess.notes.append("Some rows are short. They are taken to end in empty cells.")
        source = open_source()
    if guess.role == "nodes" and not guess.laid_out and holds_edges(file.name, siblings, source, is_unclear):
        guess.role = "edges"
        source, is_unclear = open_even_if_unclear()
    guess.source = source
    table = source.tables[0]
    names = [fold_name(name) for name in table.names or []]
    shown = abridge(names, 12) if names else f"{table.width} with no header"
    guess.description = f"{file.name}: about {sum(part.rows for part in source.tables):,} rows. Columns: {shown}."
    if is_unclear:
        guess.ask("Set `header` to true or false, or `skip` to the title lines; then name its columns.", "header")
    return guess


def _has_short_rows(source: Source) -> bool:
    try:
        for table in source.tables if source.tables[0].is_text else []:
            with closing(table.batches([0], 1 << 16)) as blocks:  # type: ignore[type-var]
                for _ in islice(blocks, _MOST_CHECKED_BLOCKS):
                    pass
    except ShortRowError:
        return True
    return False


def holds_edges(file_name: str, siblings: list[str], source: Source, is_unclear: bool) -> bool:
    """Tells from its columns and first rows whether a table is one of edges. Its header may be unclear.

    `siblings` are the names of the tables beside it.
    """
    table = source.tables[0]
    stem = file_name.partition(".")[0]
    columns = [at for at in range(table.width) if not (table.names and is_index_name(table.name(at)))]
    names = [fold_name(table.name(at)) for at in columns] if table.names else []
    if any(set(pair) <= set(names) for pair in ENDS):
        return True
    if len(columns) < 2 or set(split_words(stem)) & LABEL_WORDS:
        return False
    if set(names) & {"id", *list_id_names("node")} or set(names[:1]) & set(list_id_names(stem)):
        return False
    ids = [name for name in map(table.name, columns) if is_id_name(name) and not LABEL_WORDS & set(split_words(name))]
    if len(ids) >= 2:
        # Rows under pandas' index are nodes, unless the ids come first or are those of other tables.
        tables = {name for other in siblings for name in list_id_names(other.partition(".")[0])}
        come_first = list(map(fold_name, ids[:2])) == names[:2]
        return len(columns) == table.width or come_first or set(map(fold_name, ids)) <= tables
    if len(columns) > (2 if names else 3) or set(names) & {*LABEL_NAMES, "split", "feat"}:
        return False
    if is_unclear:
        return True
    if len(columns) == 3 and _may_hold_triples(source):
        return True
    first, second = read_sample(source, columns[:2]).values()
    numbers = as_numbers(second)
    if pa.types.is_nested(second.values.type) or (numbers is not None and (numbers % 1 != 0).any()):
        return False
    if len(columns) < table.width:
        # Beside pandas' index, two columns are ends only if they share values.
        return bool(set(first.values.to_pylist()) & set(second.values.to_pylist()))
    gives_classes = could_be_ids(first) and len(second.values.unique()) <= min(50, len(second.values) // 5)
    return not gives_classes


def _may_hold_triples(source: Source) -> bool:
    try:
        return holds_triples(replace(source, config=EdgeTableConfig()))
    except DataError:
        return True
