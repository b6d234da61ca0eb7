"""Proposes a `data` section for a folder of tables, from their names and first rows, with a note on each guess."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from partition.config import EdgeTableConfig, NodeTableConfig
from partition.errors import DataError
from partition.ingest.layout import LAYOUT, open_folder
from partition.ingest.names import ENDS
from partition.ingest.ogb import is_ogb
from partition.ingest.sample import column_at
from partition.ingest.sniff import encodings_of, features_of
from partition.ingest.sources import DEFAULT_RELATION, DEFAULT_TYPE, Source
from partition.ingest.tables import Table, plain
from partition.location import Location

_NO_TABLE = re.compile(r"(?i)^[._]|^(readme|licen[cs]e)|\.(md|rst|ya?ml|toml|py|ipynb|sh|pdf|png|jpe?g|log)$")
_USUAL = re.compile(r"feat|label|split.*|fold|time|pos|graph_id|weight|relation")
_OF_EDGES = re.compile(r"(?i)(^|[_ -])(edge|link)(s|list)?($|[_ -])")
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
    laid_out: bool = False
    """`data.dir` knows it by its name."""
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
    laid_out = {"nodes", "edges"} <= {match[1].lower() for file in files if (match := LAYOUT.fullmatch(file.name))}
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
    laid_out = all(table.laid_out for table in tables)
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


def _by_layout(name: str, path: str) -> Guess | None:
    if not (match := LAYOUT.fullmatch(name)):
        return None
    role: Any = match[1].lower()
    if role != "edges":
        return Guess(role, match[2] or DEFAULT_TYPE, {"path": path}, laid_out=True)
    if len(words := (match[2] or "").split("__")) == 3:
        return Guess(role, words[1], {"path": path, "src_type": words[0], "dst_type": words[2]}, laid_out=True)
    return Guess(role, match[2] or DEFAULT_RELATION, {"path": path}, laid_out=not match[2])


def _guess(file: Location, path: str) -> Guess:
    known, stem = _by_layout(file.name, path), file.name.partition(".")[0]
    edges = known.role == "edges" if known else _OF_EDGES.search(stem)
    config, unclear = (EdgeTableConfig if edges else NodeTableConfig)(path=path), False
    try:
        source = Source.open(stem, config, file)
    except DataError:
        source, unclear = Source.open(stem, config.model_copy(update={"header": False}), file), True
    if not source.tables:
        if known is None:
            raise DataError("it has no rows")
        known.notes.append("It has no rows.")
        return known
    table = source.tables[0]
    names = [plain(name) for name in table.names or []]
    guess = known or Guess("edges" if _has_edges(stem, names, table.width) else "nodes", stem, {"path": path})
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
    if width < 2 or any(set(pair) <= set(names) for pair in ENDS) or _OF_EDGES.search(stem):
        return width >= 2
    if set(names) & {"id", *_own_ids("node")} or set(names[:1]) & set(_own_ids(stem)):
        return False
    return width <= (2 if names else 3) or sum(bool(_AN_ID.search(name)) for name in names) >= 2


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
        guess.keys |= {"src": column_at(table, ends[0]), "dst": column_at(table, ends[1])}
    return ends


def _find_id(guess: Guess, table: Table, names: list[str]) -> list[int]:
    usual = ["graph_id", "id"] if guess.role == "graphs" else ["id"]
    known = [name for name in (*usual, *_own_ids(guess.name), *_own_ids("node")) if name in names]
    at = names.index(known[0]) if known else 0
    guess.ends = names[at : at + 1]
    if names and names[at] not in usual:
        guess.keys["id"] = column_at(table, at)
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
    encodings = encodings_of(table, rest) if guess.role != "edges" else {}
    if encodings and not guess.labelled:
        named = [names.index(name) for name in _LABELS if name in names]
        last = [rest[-1]] if not names and encodings.get(rest[-1], {}).get("encode") == "categorical" else []
        if label := [at for at in named + last if at in rest][:1]:
            rest.remove(label[0])
            guess.keys["label"], guess.labelled = column_at(table, label[0]), True
            guess.notes.append(f"The column {guess.keys['label']!r} is taken for the label.")
    fit = [at for at in rest if at in encodings and "feat" not in names]
    fit = [at for at in fit if not (names and (_AN_ID.search(names[at]) or _NO_FEATURE.search(names[at])))]
    if fit:
        guess.keys["features"] = features_of(table, {at: encodings[at] for at in fit})
        guess.notes.append("Take out any feature that would not be known when you predict.")
    if unused := [table.name(at) for at in sorted(set(rest) - set(fit))]:
        guess.notes.append(f"Not used: the columns {', '.join(unused[:20])}{', ...' * (len(unused) > 20)}.")
