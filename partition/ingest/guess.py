"""Proposes a `data` section for a folder of tables, from their names and first rows, with a note on each guess.

A build guesses columns too, in `columns` and `keys`. This adds what only a config that its user reads may risk.
"""

import re
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.config import DataConfig, EdgeTableConfig, FeatureConfig, GraphTableConfig, NodeTableConfig
from partition.errors import DataError
from partition.files.location import Location
from partition.ingest.cells import simplified
from partition.ingest.columns import Guesses, guess_columns, holds_times
from partition.ingest.keys import could_be_ids, find_index, guess_ends, guess_id, holds_triples
from partition.ingest.layout import LAYOUT, find_end_types, list_split_files, open_folder
from partition.ingest.names import (
    ENDS,
    LABEL_NAMES,
    is_id_name,
    is_index_name,
    list_id_names,
    split_of_file,
    split_words,
)
from partition.ingest.ogb import is_ogb
from partition.ingest.sample import as_numbers, classify_content, column_at, read_sample
from partition.ingest.sources import DEFAULT_RELATION, DEFAULT_TYPE, Source
from partition.ingest.tables import plain
from partition.ingest.text import ShortRowError, UnclearHeaderError
from partition.store.publish import MANIFEST

Role = Literal["nodes", "edges", "graphs"]

_NO_TABLE = re.compile(r"(?i)^[._]|^(readme|licen[cs]e)|\.(md|rst|ya?ml|toml|py|ipynb|sh|pdf|png|jpe?g|log)$")
_SURELY_A_TABLE = re.compile(r"(?i)\.(csv|tsv|parquet|arrow|feather|jsonl)($|\.)")
_EDGE_WORDS = {"edge", "edges", "edgelist", "link", "links", "linklist"}
_LABEL_WORDS = {"label", "labels", "target", "targets", "class", "classes", "y"}
_TIME_NAMES = ("date", "timestamp", "datetime", "created_at")
_CONFIGS = {"nodes": NodeTableConfig, "edges": EdgeTableConfig, "graphs": GraphTableConfig}
_LEAST_RANGE = 8
_MOST_CHECKED_BLOCKS = 128
_MOST_ID_COLUMNS = 20


@dataclass
class Guess:
    """One table's keys."""

    role: Role
    name: str
    keys: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    about: str = ""
    laid_out: bool = False
    """`data.dir` knows it by its name."""
    labelled: bool = False
    """It has labels, or may have."""
    source: Source | None = None
    """The table under the keys so far. None once nothing more can be guessed."""

    def set(self, **keys: Any) -> None:
        self.keys |= keys
        if self.source:
            config = type(self.source.config).model_validate(self.source.config.model_dump() | keys)
            self.source = replace(self.source, config=config)

    def ask(self, note: str, *keys: str) -> None:
        """Leaves these keys for the user to set, and guesses no more."""
        self.keys |= dict.fromkeys(keys)
        self.notes.append(note)
        self.source = None
        self.labelled = self.role != "edges"


@dataclass
class Proposal:
    tables: list[Guess]
    as_it_is: bool
    """Whether `data.dir` reads the folder as well as the tables' keys would."""
    notes: list[str] = field(default_factory=list)


def propose(url: str, data: DataConfig) -> Proposal:
    """`data` has the keys that the user gave for every table, such as `encoding`."""
    folder = open_folder(url)
    if is_ogb(folder):
        return Proposal([], True)
    if _is_split_edge_list(folder, data):
        return Proposal([], True, ["The train, valid and test files are one table of edges, and give its split."])
    tables, notes = _open_tables(folder, url, data)
    edges = [table for table in tables if table.role == "edges"]
    if not edges:
        raise DataError("; ".join([f"found no edge table in {folder}, with columns such as src and dst", *notes]))
    ends = pa.array(sorted({node for table in edges for node in _find_ends(table)}), pa.large_string())
    for table in tables:
        if table.role != "edges":
            _find_id(table, ends)
            _find_label(table)
    notes += _leave_out_label_files(tables)
    ids = {table.name: _list_names_of_ids(table) for table in tables if table.role == "nodes"}
    for table in tables:
        _find_time(table)
        _find_features(table, {name for kind, names in ids.items() if kind != table.name for name in names})
    for table in edges:
        _find_types(table, ids)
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
    if not files or any(_by_name(file.name, "").role == "edges" for file in folder.entries()):
        return False
    training = next(file for file in files if split_of_file(file.name) == "train")
    source = Source.open(f"data.edges.{DEFAULT_RELATION}", data.with_defaults(EdgeTableConfig()), training)
    return bool(source.tables) and _holds_edges(training, source, is_unclear=False)


def _open_tables(folder: Location, url: str, data: DataConfig) -> tuple[list[Guess], list[str]]:
    files = [file for file in folder.entries() if not _NO_TABLE.search(file.name)]
    laid_out = {"nodes", "edges"} <= {match[1].lower() for file in files if (match := LAYOUT.fullmatch(file.name))}
    tables = list[Guess]()
    notes = []
    for file in files:
        is_known = bool(LAYOUT.fullmatch(file.name))
        if not is_known and (laid_out or (file / MANIFEST).exists()):
            notes.append(f"{file.name} is left out: its name is not that of nodes, edges or graphs")
            continue
        try:
            guess = _open_table(file, f"{url.rstrip('/')}/{file.name}", data)
        except DataError as error:
            if is_known or _SURELY_A_TABLE.search(file.name):
                raise
            notes.append(f"{file.name} is left out: {error}")
            continue
        if guess.about or is_known:
            tables.append(guess)
        else:
            notes.append(f"{file.name} is left out: it has no rows")
    return tables, notes


def _by_name(name: str, path: str) -> Guess:
    if not (match := LAYOUT.fullmatch(name)):
        stem = name.partition(".")[0]
        words = set(split_words(stem))
        return Guess("edges" if words & _EDGE_WORDS and not words & _LABEL_WORDS else "nodes", stem, {"path": path})
    role: Any = match[1].lower()
    if role != "edges":
        return Guess(role, match[2] or DEFAULT_TYPE, {"path": path}, laid_out=True)
    if len(triple := (match[2] or "").split("__")) == 3:
        return Guess(role, triple[1], {"path": path, "src_type": triple[0], "dst_type": triple[2]}, laid_out=True)
    return Guess(role, match[2] or DEFAULT_RELATION, {"path": path}, laid_out=not match[2])


def _open_table(file: Location, path: str, data: DataConfig) -> Guess:
    guess = _by_name(file.name, path)

    def open_source(**keys: Any) -> Source:
        config = data.with_defaults(_CONFIGS[guess.role](**guess.keys, **keys))
        return Source.open("data.graphs" if guess.role == "graphs" else f"data.{guess.role}.{guess.name}", config, file)

    def open_even_if_unclear() -> tuple[Source, bool]:
        try:
            return open_source(), False
        except UnclearHeaderError:
            return open_source(header=False), True

    source, unclear = open_even_if_unclear()
    if not source.tables:
        guess.notes.append("It has no rows.")
        return guess
    if not unclear and _has_short_rows(source):
        guess.keys["pad_rows"] = True
        guess.notes.append("Some rows are short. They are taken to end in empty cells.")
        source = open_source()
    if guess.role == "nodes" and not guess.laid_out and _holds_edges(file, source, unclear):
        guess.role = "edges"
        source, unclear = open_even_if_unclear()
    guess.source = source
    table = source.tables[0]
    names = [plain(name) for name in table.names or []]
    shown = ", ".join(names[:12]) + ", ..." * (len(names) > 12) if names else f"{table.width} with no header"
    guess.about = f"{file.name}: about {sum(own.rows for own in source.tables):,} rows. Columns: {shown}."
    if unclear:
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


def _holds_edges(file: Location, source: Source, is_unclear: bool) -> bool:
    table = source.tables[0]
    stem = file.name.partition(".")[0]
    columns = [at for at in range(table.width) if not (table.names and is_index_name(table.name(at)))]
    names = [plain(table.name(at)) for at in columns] if table.names else []
    if any(set(pair) <= set(names) for pair in ENDS):
        return True
    if len(columns) < 2 or set(split_words(stem)) & _LABEL_WORDS:
        return False
    if set(names) & {"id", *list_id_names("node")} or set(names[:1]) & set(list_id_names(stem)):
        return False
    ids = [name for name in map(table.name, columns) if is_id_name(name) and not _LABEL_WORDS & set(split_words(name))]
    if len(ids) >= 2:
        # Rows under pandas' index are nodes, unless the ids come first or are those of other tables.
        tables = {name for other in file.parent.entries() for name in list_id_names(other.name.partition(".")[0])}
        come_first = list(map(plain, ids[:2])) == names[:2]
        return len(columns) == table.width or come_first or set(map(plain, ids)) <= tables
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


def _find_ends(edges: Guess) -> list[str]:
    """Sets the keys of the ends, and returns the ids that the first rows name."""
    if not edges.source:
        return []
    try:
        keys = guess_ends(edges.source)
    except DataError:
        edges.ask("Set `src` and `dst` to the columns of an edge's ends.", "src", "dst")
        return []
    table = edges.source.tables[0]
    if table.names is None and "relation" not in keys:
        positions = [0, 1]
    else:
        picks = [edges.source.find(table, end, keys.get(end), end) for end in ("src", "dst")]
        positions = [pick for pick in picks if isinstance(pick, int)]
        edges.set(**({} if tuple(plain(table.name(at)) for at in positions) in ENDS else keys))
    ends = (cells.values for cells in read_sample(edges.source, positions).values())
    return [node for values in ends for node in _as_text(values).drop_null().to_pylist()]


def _as_text(ids: pa.Array) -> pa.Array:
    return pa.nulls(len(ids), pa.large_string()) if pa.types.is_nested(ids.type) else ids.cast(pa.large_string())


def _find_id(nodes: Guess, ends: pa.Array) -> None:
    """Where names do not tell, the id is the column that holds most of the edges' ends."""
    if not nodes.source:
        return
    source = nodes.source
    table = nodes.source.tables[0]
    try:
        keys = guess_id(source)
        nodes.set(**(keys if table.names and keys.get("id") != "graph_id" else {}))
        return
    except DataError:
        pass
    index = find_index(table)
    positions = [at for at in range(table.width) if at < _MOST_ID_COLUMNS or at == index or is_id_name(table.name(at))]
    candidates = [at for at, cells in read_sample(source, positions).items() if could_be_ids(cells)]
    found = dict.fromkeys(candidates, 0)
    for own in source.tables if candidates else []:
        for batch in own.batches(candidates, 1 << 16):
            for at, column in zip(candidates, batch, strict=True):
                found[at] += pc.is_in(_as_text(simplified(column)), ends).true_count
    best = [at for at in candidates if found[at] == max(found.values())]
    best = [at for at in best if is_id_name(table.name(at))] or best
    if len(best) != 1:
        nodes.ask("Set `id` to the column of the ids that the edges name.", "id")
        return
    nodes.set(id=column_at(table, best[0]))
    shown = "pandas' index" if best[0] == index else f"The column {table.name(best[0])!r}"
    nodes.notes.append(f"{shown} is taken for the id.")


def _find_label(nodes: Guess) -> None:
    if not nodes.source:
        return
    source = nodes.source
    table = nodes.source.tables[0]
    names = [plain(name) for name in table.names or []]
    last = table.width - 1
    if "label" in names:
        return
    has_coordinates = "x" in names and as_numbers(read_sample(source, [names.index("x")]).popitem()[1]) is not None
    found = [names.index(name) for name in LABEL_NAMES if name in names and not (name == "y" and has_coordinates)]
    is_label_file = table.width == 2 and bool(set(split_words(nodes.name)) & _LABEL_WORDS)
    if is_label_file or (last and not names and classify_content(read_sample(source, [last])[last]) == "categories"):
        found.append(last)
    id_column = source.find(table, "id", source.config.id, "id") or 0
    if found := [at for at in found if at != id_column]:
        nodes.set(label=column_at(table, found[0]))
        nodes.notes.append(f"The column {nodes.keys['label']!r} is taken for the label.")


def _leave_out_label_files(tables: list[Guess]) -> list[str]:
    """A file of labels beside a node table is no node type of its own."""
    nodes = [table for table in tables if table.role == "nodes"]
    files = [table for table in nodes if not table.laid_out and set(split_words(table.name)) & _LABEL_WORDS]
    if len(files) == len(nodes):
        return []
    for table in files:
        tables.remove(table)
    return [f"{table.keys['path']} is left out: to learn its labels, join them to the node table" for table in files]


def _list_names_of_ids(nodes: Guess) -> list[str]:
    given = nodes.keys.get("id")
    return [*list_id_names(nodes.name), *([plain(given)] if isinstance(given, str) else [])]


def _find_time(guess: Guess) -> None:
    """Passes over a `time` that holds times of day or durations, and chooses among several dates by their names."""
    if not guess.source or not (table := guess.source.tables[0]).names:
        return
    sample = read_sample(guess.source, list(range(table.width)))
    contents = {at: classify_content(cells) for at, cells in sample.items()}
    usual = next((at for at in sample if plain(table.name(at)) == "time"), None)
    if usual is not None and contents[usual] in ("dates", "numbers"):
        return
    found = [at for at in sample if holds_times(sample[at], contents[at])]
    found = [at for at in found if plain(table.name(at)) in _TIME_NAMES][:1] or found
    if len(found) > 1:
        guess.set(time="")
        guess.keys["time"] = None if usual is None else table.name(found[0])
        guess.notes.append('Set `time` to the column that says from when a row is known, or to "" for none.')
    elif found:
        guess.set(time=column_at(table, found[0]))
        guess.notes.append(f"The column {guess.keys['time']!r} is taken for the time from which a row is known.")
    elif usual is not None:
        guess.set(time="")
        guess.notes.append("The column `time` holds neither numbers nor dates, so it is not taken for the time.")


def _find_features(guess: Guess, foreign_ids: set[str]) -> None:
    """Writes out the features that a build would guess, with the fills that they need."""
    if not guess.source:
        return
    source = guess.source
    table = guess.source.tables[0]
    if table.names is None and source.config.label is None and guess.role != "edges":
        source = replace(source, config=source.config.model_copy(update={"label": [""]}))
    guesses = guess_columns(source)
    guess.labelled = bool(guesses.source.labels(table))
    options = {}
    for at, feature in guesses.source.features(table) if "features" in guesses.keys else []:
        assert isinstance(at, int)
        if plain(table.name(at)) in foreign_ids:
            guesses.left_out[at] = "it is named like an id"
        else:
            options[at] = _choose_options(guesses, at, feature)
    if "features" in guesses.keys:
        guess.keys["features"] = _list_features(source, options)
        guess.notes.append("Take out any feature that would not be known when you predict.")
    for reason in dict.fromkeys(guesses.left_out.values()):
        unused = [table.name(at) or str(at) for at, own in sorted(guesses.left_out.items()) if own == reason]
        guess.notes.append(f"Not used: {', '.join(unused[:20])}{', ...' * (len(unused) > 20)} ({reason}).")


def _choose_options(guesses: Guesses, at: int, feature: FeatureConfig) -> dict[str, Any]:
    if feature.encode:
        return {"encode": feature.encode}
    if classify_content(guesses.sample[at]) == "numbers and words":  # The build names the word.
        return {}
    return {} if np.isfinite(guesses.sample[at].matrix()).all() else {"fill": "mean"}


def _list_features(source: Source, options: dict[int, dict[str, Any]]) -> list[Any]:
    """A long run of like columns is a range."""
    features = []
    for (_, own), members in groupby(enumerate(options), lambda pair: (pair[1] - pair[0], options[pair[1]])):
        run = [at for _, at in members]
        is_range = len(run) >= _LEAST_RANGE
        columns = [f"{run[0]}..{run[-1]}"] if is_range else [column_at(source.tables[0], at) for at in run]
        features += [{"column": column, **own} if own else column for column in columns]
    return features


def _find_types(edges: Guess, ids: dict[str, list[str]]) -> None:
    if "src_type" in edges.keys:
        return
    among = f", among {', '.join(ids)}" if len(ids) > 1 else ", to the same name or to different ones"
    try:
        types = find_end_types(edges.source or Source("", EdgeTableConfig(), []), ids)
    except DataError:
        edges.keys |= {"src_type": None, "dst_type": None}
        edges.notes.append(f"Set `src_type` and `dst_type`{among}.")
        return
    if len({*ids, *types}) > 1:
        edges.keys |= {"src_type": types[0], "dst_type": types[1]}
    elif "src" in edges.keys:
        edges.notes.append("Both ends are taken for one type of node. If they differ, set `src_type` and `dst_type`.")
