"""Proposes a `data` section for a folder of tables, from their names and first rows, with a note on each guess."""

import re
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from partition.config import Column, EdgeTableConfig, NodeTableConfig
from partition.errors import DataError
from partition.ingest.cells import Cells, is_list, is_text, simplified
from partition.ingest.layout import LAYOUT, open_folder
from partition.ingest.ogb import is_ogb
from partition.ingest.sources import DEFAULT_RELATION, DEFAULT_TYPE, ENDS, Source
from partition.ingest.tables import Table, plain
from partition.location import Location

_SAMPLE_ROWS, _MOST_CATEGORIES, _LEAST_RANGE = 2000, 200, 8
_NO_TABLE = re.compile(r"(?i)^[._]|^(readme|licen[cs]e)|\.(md|rst|ya?ml|toml|py|ipynb|sh|pdf|png|jpe?g|log)$")
_USUAL = re.compile(r"feat|label|split.*|fold|time|pos|graph_id|weight|relation")
_LABELS = ("label", "labels", "class", "target", "y", "category")
_AN_ID = re.compile(r"(^|[_ .])(id|node)([_ .]?\d)?$|^(src|dst|source|target|from|to)[_ .]")
_NO_FEATURE = re.compile(r"^(unnamed: \d+|index|__.*|)$|(^|[_ ])(label|class|target|mask|train|val|valid|test)($|[_ ])")


@dataclass
class Guess:
    """One table's keys."""

    role: Literal["nodes", "edges", "graphs"]
    name: str
    keys: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    about: str = ""
    labelled: bool = False
    """It has labels, or may have."""
    ends: list[str] = field(default_factory=list)
    """The names of an edge table's two columns, or of a node table's id."""


@dataclass
class Proposal:
    tables: list[Guess]
    as_it_is: bool
    """Whether `data.dir` reads the folder as well as the tables' keys would."""
    notes: list[str] = field(default_factory=list)


def propose(url: str) -> Proposal:
    folder = open_folder(url)
    if is_ogb(folder):
        return Proposal([], True)
    files = [file for file in folder.entries() if not _NO_TABLE.search(file.name)]
    laid_out = any(match[1].lower() == "edges" for file in files if (match := LAYOUT.fullmatch(file.name)))
    tables, notes = list[Guess](), []
    for file in files:
        try:
            if laid_out and not LAYOUT.fullmatch(file.name):
                raise DataError("its name is not that of nodes, edges or graphs")
            tables.append(_guess(file, f"{url.rstrip('/')}/{file.name}"))
        except DataError as error:
            if LAYOUT.fullmatch(file.name):
                raise
            notes.append(f"{file.name} is left out: {error}")
    if not any(table.role == "edges" for table in tables):
        raise DataError("; ".join([f"found no edge table in {folder}, with columns such as src and dst", *notes]))
    as_it_is = laid_out and all(table.keys.keys() <= {"path", "src_type", "dst_type"} for table in tables)
    if len({(table.role, table.name) for table in tables}) < len(tables):
        if not laid_out:
            raise DataError(f"two tables in {folder} have the same name before the dot; rename or remove one")
        as_it_is = True  # `data.edges` holds a name once.
        notes.append("Relations share a name, so only the usual columns are read.")
    for table in tables:
        if table.role == "edges" and "src_type" not in table.keys:
            _find_types(table, [nodes for nodes in tables if nodes.role == "nodes"])
    return Proposal(tables, as_it_is, notes)


def _guess(file: Location, path: str) -> Guess:
    layout, stem = LAYOUT.fullmatch(file.name), file.name.partition(".")[0]
    edges = layout is not None and layout[1].lower() == "edges"
    config, unclear = (EdgeTableConfig if edges else NodeTableConfig)(path=path), False
    try:
        source = Source.open(stem, config, file)
    except DataError:
        source, unclear = Source.open(stem, config.model_copy(update={"header": False}), file), True
    if not source.tables:
        raise DataError(f"{file} has no rows")
    table = source.tables[0]
    names = [plain(name) for name in table.names or []]
    if layout:
        role: Any = layout[1].lower()
        guess = Guess(role, layout[2] or (DEFAULT_RELATION if edges else DEFAULT_TYPE), {"path": path})
        if edges and len(words := guess.name.split("__")) == 3:
            guess.name, guess.keys = words[1], guess.keys | {"src_type": words[0], "dst_type": words[2]}
    else:
        guess = Guess("edges" if _has_edges(stem, names, table.width) else "nodes", stem, {"path": path})
    shown = ", ".join(names[:12]) + ", ..." * (len(names) > 12) if names else f"{table.width} with no header"
    guess.about = f"{file.name}: about {sum(own.rows for own in source.tables):,} rows. Columns: {shown}."
    if unclear:
        guess.keys["header"], guess.labelled = None, guess.role != "edges"
        guess.notes.append("Set `header` to true or false, or `skip` to the title lines; then name its columns.")
        return guess
    taken = _find_ends(guess, table, names) if guess.role == "edges" else _find_id(guess, table, names)
    _find_data(guess, table, names, [at for at in range(table.width) if at not in taken])
    return guess


def _own_ids(stem: str) -> list[str]:
    """The names that the ids of a table such as users.csv go by."""
    kinds = [plain(stem), plain(stem).removesuffix("s"), re.sub("ies$", "y", plain(stem))]
    return [kind + ending for ending in ("_id", "id", " id", "") for kind in kinds]


def _has_edges(stem: str, names: list[str], width: int) -> bool:
    if width < 2 or any(set(pair) <= set(names) for pair in ENDS) or re.search("edge|link", stem.lower()):
        return width >= 2
    if set(names) & {"id", *_own_ids("node")} or set(names[:1]) & set(_own_ids(stem)):
        return False
    return width <= (2 if names else 3) or sum(bool(_AN_ID.search(name)) for name in names) >= 2


def _column(table: Table, at: int) -> Column:
    """By name, where that is not ambiguous."""
    names = [plain(name) for name in table.names or []]
    clear = names and names.count(names[at]) == 1 and not re.search(r"^$|\.\.|\.npy$", names[at])
    return table.name(at) if clear else at


def _find_ends(guess: Guess, table: Table, names: list[str]) -> list[int]:
    if usual := next((pair for pair in ENDS if set(pair) <= set(names)), None):
        return [names.index(name) for name in usual]
    ids = [at for at, name in enumerate(names) if _AN_ID.search(name) and name not in ("id", "edge_id", "graph_id")]
    ends = ids[:2] if len(ids) >= 2 else [0, 1]
    if names:
        guess.ends = [names[at] for at in ends]
        if len(ids) < 2 and table.width > 2:
            guess.keys |= {"src": None, "dst": None}
            guess.notes.append("Set `src` and `dst` to the columns of an edge's ends.")
            return list(range(table.width))
        guess.keys |= {"src": _column(table, ends[0]), "dst": _column(table, ends[1])}
    return ends


def _find_id(guess: Guess, table: Table, names: list[str]) -> list[int]:
    usual = ["graph_id", "id"] if guess.role == "graphs" else ["id"]
    known = [name for name in (*usual, *_own_ids(guess.name), *_own_ids("node")) if name in names]
    at = names.index(known[0]) if known else 0
    guess.ends = names[at : at + 1]
    if names and names[at] not in usual:
        guess.keys["id"] = _column(table, at)
        guess.notes += ["The first column is taken for the id."] * (not known)
    return [at]


def _find_types(edges: Guess, nodes: list[Guess]) -> None:
    found = [
        next((own.name for own in nodes if end in (*own.ends, *_own_ids(own.name))), None) for end in edges.ends
    ] or [None, None]
    if len(nodes) > 1:
        edges.keys |= dict(zip(("src_type", "dst_type"), found, strict=True))
        if None in found:
            edges.notes.append(f"Set `src_type` and `dst_type`, among {', '.join(own.name for own in nodes)}.")
    elif edges.ends and None in found:
        edges.notes.append("Both ends are taken for one type of node. If they differ, set `src_type` and `dst_type`.")


def _find_data(guess: Guess, table: Table, names: list[str], rest: list[int]) -> None:
    """The label and the features. A column that might give the label away is left for the user to add."""
    usual = [at for at in rest if names and _USUAL.fullmatch(names[at])]
    if guess.role != "edges":
        usual = [at for at in usual if names[at] not in ("weight", "relation")]
    rest, guess.labelled = [at for at in rest if at not in usual], "label" in names
    encodings = _encodings(table, rest) if guess.role != "edges" else {}
    if encodings and not guess.labelled:
        named = [names.index(name) for name in _LABELS if name in names]
        last = [rest[-1]] if not names and encodings.get(rest[-1], {}).get("encode") == "categorical" else []
        if label := [at for at in named + last if at in rest][:1]:
            rest.remove(label[0])
            guess.keys["label"], guess.labelled = _column(table, label[0]), True
            guess.notes.append(f"The column {guess.keys['label']!r} is taken for the label.")
    fit = [at for at in rest if at in encodings and "feat" not in names]
    fit = [at for at in fit if not (names and (_AN_ID.search(names[at]) or _NO_FEATURE.search(names[at])))]
    if fit:
        guess.keys["features"] = _features(table, {at: encodings[at] for at in fit})
        guess.notes.append("Take out any feature that would not be known when you predict.")
    if unused := [table.name(at) for at in sorted(set(rest) - set(fit))]:
        guess.notes.append(f"Not used: the columns {', '.join(unused[:20])}{', ...' * (len(unused) > 20)}.")


def _encodings(table: Table, positions: list[int]) -> dict[int, dict[str, Any]]:
    """For each column that can be a feature, the options that it needs."""
    with closing(table.batches(positions or [0], _SAMPLE_ROWS)) as batches:  # type: ignore[type-var]
        sample, found = next((batch for batch in batches if len(batch[0])), []), dict[int, dict[str, Any]]()
    for at, column in zip(positions, sample, strict=False):
        values = simplified(column[:_SAMPLE_ROWS])
        try:
            if (finite := np.isfinite(Cells(table, table.name(at), values, str, False).matrix())).any():
                found[at] = {} if finite.all() else {"fill": "mean"}
        except DataError:
            words = simplified(values.flatten()) if is_list(values) else values
            if is_text(words) and _are_categories(words):
                found[at] = {"encode": "multi_hot" if is_list(values) else "categorical"}
    return found


def _are_categories(words: pa.Array) -> bool:
    return 1 < len(words.drop_null().unique()) <= min(_MOST_CATEGORIES, len(words) // 2)


def _features(table: Table, encodings: dict[int, dict[str, Any]]) -> list[Any]:
    """A long run of like columns is a range."""
    features = []
    for (_, options), members in groupby(enumerate(encodings), lambda pair: (pair[1] - pair[0], encodings[pair[1]])):
        run = [at for _, at in members]
        columns = [f"{run[0]}..{run[-1]}"] if len(run) >= _LEAST_RANGE else [_column(table, at) for at in run]
        features += [{"column": column, **options} if options else column for column in columns]
    return features
