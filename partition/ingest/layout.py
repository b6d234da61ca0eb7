"""From the `data` section to sources: the tables that it names, or those of a folder."""

import re

from partition.config import DataConfig, EdgeTableConfig, GraphTableConfig, NodeTableConfig
from partition.errors import DataError
from partition.ingest.files import COMPRESSED
from partition.ingest.ogb import is_ogb, open_ogb
from partition.ingest.sources import DEFAULT_RELATION, DEFAULT_TYPE, Source, Sources
from partition.location import Location

_FORMATS = "parquet|pq|arrow|feather|ipc|csv|tsv|txt|jsonl|ndjson|npy"
LAYOUT = re.compile(rf"(nodes|edges|graphs)(?:_([^.]+))?(?:\.(?:{_FORMATS}){COMPRESSED})?", re.IGNORECASE)


def open_folder(url: str) -> Location:
    folder = Location.of(url)
    if not folder.fs.isdir(folder.path):
        raise DataError(f"data.dir: there is no folder {folder}")
    return folder


def open_sources(data: DataConfig) -> Sources:
    if data.dir is not None:
        folder = open_folder(data.dir)
        return open_ogb(folder) if is_ogb(folder) else _scan(folder)
    if not data.edges:
        raise DataError("no edge table is given; set data.dir, or data.edges.<name>.path")
    sources = Sources({name: Source.open(f"data.nodes.{name}", config) for name, config in data.nodes.items()})
    sources.graphs = Source.open("data.graphs", data.graphs) if data.graphs else None
    for name, config in data.edges.items():
        _add_edges(sources, name, config)
    return sources


def _add_edges(sources: Sources, name: str, config: EdgeTableConfig, at: Location | None = None) -> None:
    key, types = f"data.edges.{name}", list(sources.nodes) or [DEFAULT_TYPE]
    for end in ("src_type", "dst_type"):
        if getattr(config, end) is None and len(types) > 1:
            raise DataError(f"there are several node types ({', '.join(types)}); set {key}.{end}")
    src, dst = (types[0] if given is None else given for given in (config.src_type, config.dst_type))
    sources.edges[src, name, dst] = Source.open(key, config, at)


def _scan(folder: Location) -> Sources:
    found: dict[tuple[str, str | None], Location] = {}
    for file in folder.entries():
        if match := LAYOUT.fullmatch(file.name):
            if (other := found.setdefault((match[1].lower(), match[2]), file)) != file:
                raise DataError(f"data.dir holds both {other.name} and {file.name}; keep one, or name the tables")
        elif re.match(r"(nodes|edges|graphs)[._].*\.(parquet|csv|tsv)$", file.name):
            raise DataError(f"cannot tell what {file} is: in data.dir, a type's or a relation's name has no dots")
    sources = Sources()
    for (kind, name), file in found.items():
        if kind == "nodes":
            name = name or DEFAULT_TYPE
            sources.nodes[name] = Source.open(f"data.nodes.{name}", NodeTableConfig(path=str(file)), file)
        elif (kind, name) == ("graphs", None):
            sources.graphs = Source.open("data.graphs", GraphTableConfig(path=str(file)), file)
    for (kind, name), file in found.items():
        if (kind, name) == ("edges", None):
            _add_edges(sources, DEFAULT_RELATION, EdgeTableConfig(path=str(file)), file)
        elif kind == "edges" and len(words := str(name).split("__")) == 3:
            _add_edges(sources, words[1], EdgeTableConfig(path=str(file), src_type=words[0], dst_type=words[2]), file)
        elif kind == "edges":
            raise DataError(f"{file} is not named edges_<source type>__<relation>__<target type>")
    if not sources.edges:
        raise DataError(f"data.dir: {folder} has no edge table, such as edges.csv; `ugnn init` takes other names")
    return sources
