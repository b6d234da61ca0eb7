"""From the `data` section to sources: the tables that it names, or those of a folder."""

import logging
import re
from pathlib import Path
from typing import Any

from partition.config import Config, DataConfig, EdgeTableConfig, GraphTableConfig, NodeTableConfig
from partition.errors import DataError
from partition.external.team import Team
from partition.files.location import Location
from partition.ingest.agreement import comparing_absence, require_same
from partition.ingest.feeds import FeedTable, feed_range
from partition.ingest.files import COMPRESSED
from partition.ingest.keys import guess_ends
from partition.ingest.market import MatrixMarketTable
from partition.ingest.names import are_two_types, entity_of, list_id_names, split_of_file
from partition.ingest.ogb import is_ogb, open_ogb
from partition.ingest.sources import DEFAULT_RELATION, DEFAULT_TYPE, Source, Sources
from partition.ingest.sql import Databases
from partition.ingest.tables import fold_name

log = logging.getLogger(__name__)

_FORMATS = "parquet|pq|arrow|feather|ipc|csv|tsv|txt|jsonl|ndjson|npy|mtx"
LAYOUT = re.compile(rf"(nodes|edges|graphs)(?:_([^.]+))?(?:\.(?:{_FORMATS}){COMPRESSED})?", re.IGNORECASE)


def open_folder(url: str) -> Location:
    folder = Location.of(url)
    if not folder.fs.isdir(folder.path):
        raise DataError(f"data.dir: there is no folder {folder}")
    return folder


def list_split_files(folder: Location) -> list[Location]:
    """Returns a folder's train, valid and test files, if it has a training file and another."""
    files = [file for file in folder.entries() if split_of_file(file.name) and folder.fs.isfile(file.path)]
    splits = {split_of_file(file.name) for file in files}
    return files if "train" in splits and len(splits) > 1 else []


def open_sources(data: DataConfig, scratch: Path | None = None, team: Team | None = None) -> Sources:
    """Opens every table that the `data` section names, or that its folder holds.

    Those of a database are copied to the disk of the folder `scratch`. With a `team` it is a collective.
    """
    team = team or Team()
    if data.dir is not None:
        with comparing_absence(team, "data.dir"):
            folder = open_folder(data.dir)
        names = [file.name for file in folder.entries() if LAYOUT.fullmatch(file.name) or split_of_file(file.name)]
        require_same(team, "data.dir", dict.fromkeys(names + ["raw"] * is_ogb(folder), True))
        if not is_ogb(folder):
            return _scan_folder(folder, data, team, scratch)
        if data.tables:
            raise DataError(f"{folder} is an OGB data set, whose tables take no keys; remove {min(data.tables)}")
        return open_ogb(folder, team)
    if data.url and not data.tables:
        raise DataError("data.url alone names no table; `ugnn init` with the same data.url writes a config for them")
    if not data.edges and not any(nodes.links for nodes in data.nodes.values()):
        raise DataError("no edge table is given; set data.dir, data.edges.<name>.path or data.nodes.<name>.links")
    sources = Sources()
    with Databases(scratch, team=team) as databases:

        def open_table(key: str, config: Config) -> Source[Config]:
            return Source.open(key, data.with_defaults(config), databases=databases, team=team, scratch=scratch)

        sources.nodes = {name: open_table(f"data.nodes.{name}", table) for name, table in data.nodes.items()}
        sources.graphs = open_table("data.graphs", data.graphs) if data.graphs else None
        edges = [(name, open_table(f"data.edges.{name}", table)) for name, table in data.edges.items()]
    return _add_edges(sources, edges)


def _add_edges(sources: Sources, edges: list[tuple[str, Source[EdgeTableConfig]]]) -> Sources:
    """Adds each edge table to `sources`, under its source type, its name and its destination type."""
    ids = {name: _list_names_of_ids(name, source) for name, source in sources.nodes.items()}
    for name, source in edges:
        src, dst = find_end_types(source, ids)
        sources.edges[src, name, dst] = source
    untyped = [source for key, source in sources.edges.items() if DEFAULT_TYPE in key[::2] and not ids]
    guessed = {key[0] for key, source in sources.edges.items() if source.config.src_type is None} - {DEFAULT_TYPE}
    if untyped and guessed and untyped[0].config.src_type is None:
        raise DataError(
            f"there are several node types, such as {min(guessed)}; set {untyped[0].key}.src_type and dst_type"
        )
    for key, source in sources.edges.items():
        matrix = source.tables[0] if len(source.tables) == 1 else None
        if isinstance(matrix, MatrixMarketTable):
            for name, count in zip(key[::2], matrix.shape, strict=True):
                if name not in sources.nodes and len(edges) == 1:  # Its size counts nodes that no edge names.
                    table = FeedTable(matrix.file, count, {"id": feed_range(count, least=1)})
                    config = NodeTableConfig(path=str(matrix.file))
                    sources.nodes[name] = Source(f"data.nodes.{name}", config, [table], [matrix.file])
    return sources


def _list_names_of_ids(name: str, source: Source[NodeTableConfig]) -> list[str]:
    """Returns the names under which an edge table may refer to these nodes."""
    id_column = source.config.id
    return [
        *list_id_names(name),
        *([fold_name(id_column)] if isinstance(id_column, str) and fold_name(id_column) != "id" else []),
    ]


def find_end_types(source: Source[EdgeTableConfig], ids: dict[str, list[str]]) -> tuple[str, str]:
    """Returns the node types of an edge table's ends. `ids` has the names of the ids of each type that has a table."""
    config = source.config
    if config.src_type is not None and config.dst_type is not None:
        return config.src_type, config.dst_type
    names = _name_ends(source)
    guessed = [next((ntype for ntype, known in ids.items() if fold_name(name) in known), None) for name in names]
    is_unset = config.src_type is None and config.dst_type is None
    matrix = source.tables[0] if source.tables else None
    if is_unset and not ids and isinstance(matrix, MatrixMarketTable):
        return (DEFAULT_TYPE, DEFAULT_TYPE) if matrix.shape[0] == matrix.shape[1] else ("row", "column")
    # One node table that is named for neither end holds the nodes of both.
    if is_unset and None in guessed and (not ids or any(guessed)):
        two_types = are_two_types(*names)
        if two_types is None:
            raise DataError(
                f"the columns {names[0]!r} and {names[1]!r} of {config.origin} may hold one type of node or two; set "
                f"{source.key}.src_type and {source.key}.dst_type, to the same name or to different ones"
            )
        if two_types:
            guessed = [ntype or entity_of(name) for ntype, name in zip(guessed, names, strict=True)]
            log.info(f"{source.key}: the columns {names[0]!r} and {names[1]!r} are taken for two types of node")
    types = []
    for end, configured, ntype in zip(
        ("src_type", "dst_type"), (config.src_type, config.dst_type), guessed, strict=True
    ):
        if configured is None and ntype is None and len(ids) > 1:
            raise DataError(f"there are several node types ({', '.join(ids)}); set {source.key}.{end}")
        types.append(configured if configured is not None else ntype or next(iter(ids), DEFAULT_TYPE))
    return types[0], types[1]


def _name_ends(source: Source[EdgeTableConfig]) -> list[str]:
    if not source.tables or source.tables[0].names is None:
        return ["", ""]
    table = source.tables[0]
    config = source.config.model_copy(update=guess_ends(source))
    picks = [source.find(table, end, getattr(config, end), end) for end in ("src", "dst")]
    return [table.name(pick) if isinstance(pick, int) else "" for pick in picks]


def _scan_folder(folder: Location, data: DataConfig, team: Team, scratch: Path | None) -> Sources:
    """Opens the tables of a folder by their names, such as nodes_user.csv or edges_user__buys__item.csv."""
    table_files: dict[tuple[str, str | None], Location] = {}
    for file in folder.entries():
        if match := LAYOUT.fullmatch(file.name):
            other = table_files.setdefault((match[1].lower(), match[2]), file)
            if other != file:
                raise DataError(f"data.dir holds both {other.name} and {file.name}; keep one, or name the tables")
        elif re.match(r"(nodes|edges|graphs)[._].*\.(parquet|csv|tsv)$", file.name):
            raise DataError(f"cannot tell what {file} is: in data.dir, a type's or a relation's name has no dots")
    sources = Sources()
    edges = []
    keys = set[str]()
    configs = data.tables

    def open_table(
        key: str, config_type: type[Config], at: Location | list[Location], **settings: Any
    ) -> Source[Config]:
        keys.add(key)
        path = str(folder if isinstance(at, list) else at)
        config: Any = configs.get(key, config_type()).model_copy(update={"path": path, **settings})
        return Source.open(key, data.with_defaults(config), at, team=team, scratch=scratch)

    for (role, name), file in sorted(table_files.items(), key=lambda entry: entry[0][0] == "edges"):
        if role == "nodes":
            name = name or DEFAULT_TYPE
            sources.nodes[name] = open_table(f"data.nodes.{name}", NodeTableConfig, file)
        elif (role, name) == ("graphs", None):
            sources.graphs = open_table("data.graphs", GraphTableConfig, file)
        elif (role, name) == ("edges", None):
            edges.append((DEFAULT_RELATION, open_table(f"data.edges.{DEFAULT_RELATION}", EdgeTableConfig, file)))
        elif role == "edges" and len(str(name).split("__")) == 3:
            src_type, relation, dst_type = str(name).split("__")
            source = open_table(f"data.edges.{relation}", EdgeTableConfig, file, src_type=src_type, dst_type=dst_type)
            edges.append((relation, source))
        elif role == "edges":
            raise DataError(f"{file} is not named edges_<source type>__<relation>__<target type>")
    files = [] if edges else list_split_files(folder)
    if files:
        edges.append((DEFAULT_RELATION, open_table(f"data.edges.{DEFAULT_RELATION}", EdgeTableConfig, files)))
    if not edges and not any(source.links for source in sources.nodes.values()):
        raise DataError(f"data.dir: {folder} has no edge table, such as edges.csv; `ugnn init` takes other names")
    read = {file.path for _, source in edges for file in source.files or []}
    unread = [file.name for file in folder.entries() if file.path not in read and not LAYOUT.fullmatch(file.name)]
    unread = [name for name in unread if re.search(rf"\.({_FORMATS}){COMPRESSED}$", name)]
    if unread:
        log.warning(f"Not read, since data.dir knows no table by such a name: {', '.join(unread):.400}")
    if unknown := configs.keys() - keys:
        raise DataError(f"{min(unknown)} is not a table of data.dir, which has {', '.join(sorted(keys)):.400}")
    return _add_edges(sources, edges)
