"""The `data` and `partition` sections of a config."""

import codecs
import re
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    Field,
    FiniteFloat,
    NonNegativeInt,
    model_validator,
)

from partition.section import Section

Column = NonNegativeInt | str
"""A position from 0, a name, or a .npy file. None stands for the usual name, if the table has it; "" for no column."""

StoredEncode = Literal["number", "duration", "timestamp", "categorical", "embedding", "multi_hot", "text"]
"""What a store records. There, `categorical` is always one-hot."""
Encode = Literal[StoredEncode, "one_hot"]
Fill = FiniteFloat | Literal["mean", "flag"]
Separator = Annotated[str, Field(min_length=1)]
TimeUnit = Literal["s", "ms", "us", "ns"]
LabelKind = Literal["class", "number"]
Balance = Literal["nodes", "edges", "train"]


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _check_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not the name of an encoding, as cp1252 and utf-16 are") from None
    return codecs.lookup(name).name


def _check_database_url(url: str) -> str:
    """Refuses, without quoting it, a URL in which a password could not be found and hidden."""
    if url.startswith("sqlite://"):
        return url
    if not url.startswith(("postgresql://", "postgres://")):
        raise ValueError("a database is sqlite:///FILE or postgresql://USER@HOST:PORT/NAME; a file's URL is a `path`")
    is_clear = re.fullmatch(r"\w+://([^@/?\s]*@)?[^@/?\s]*(/[^@?\s]*)?(\?(\w+=[^@;=&\s]*(&|$))*)?", url)
    if not is_clear or re.search(r"%(?![0-9a-fA-F]{2})|%00", url):
        raise ValueError("percent-encode any space or @ / ? & = ; % in its parts, or give the password in PGPASSWORD")
    return url


DatabaseUrl = Annotated[str, AfterValidator(_check_database_url)]
Spellings = Annotated[list[str], BeforeValidator(_as_list)]
TextEncoding = Annotated[str, AfterValidator(_check_encoding)]


class FeatureConfig(BaseModel, extra="forbid"):
    column: Column
    encode: Encode | None = None
    fill: Fill | None = None
    separator: Separator | None = None
    model: Annotated[str, Field(min_length=1)] | None = None
    width: Annotated[int, Field(ge=1, le=65_536)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_column(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"column": value}

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        if self.separator is not None and self.encode != "multi_hot":
            raise ValueError("`separator` goes with `encode: multi_hot`")
        if self.fill is not None and self.encode not in (None, "number", "duration"):
            raise ValueError("`fill` is for numbers and durations; the other encodings mark a missing value themselves")
        if self.model is not None and self.encode != "text":
            raise ValueError("`model` goes with `encode: text`")
        if self.width is not None and (self.encode not in ("embedding", "text") or self.model):
            raise ValueError("`width` goes with `encode: embedding`, or with `encode: text` and no `model`")
        return self


class TableConfig(Section):
    path: str = ""
    """A file, a folder, a glob or a Delta table. Unset beside `data.dir`, whose table then takes these keys."""
    url: DatabaseUrl | None = None
    """A database in place of `path`: `postgresql://user@host/name` or `sqlite:///file.db`."""
    table: str | None = None
    """The database's table or view to read."""
    query: str | None = None
    """A `SELECT`, in place of `table`."""
    header: bool | None = None
    """Whether a text table has one. Unset, it is found."""
    skip: NonNegativeInt = 0
    """Title lines to pass over."""
    encoding: TextEncoding | None = None
    """Of a text table, such as `cp1252` or `utf-16`. Unset, UTF-8."""
    pad_rows: bool = False
    """A text row with too few cells ends in empty ones."""
    missing: Spellings | None = None
    """Further spellings of "no value", in place of `data.missing`."""
    features: Annotated[list[FeatureConfig], BeforeValidator(_as_list)] | None = None
    """Columns, or mappings of `column` and any of `encode`, `fill`, `separator`, `model` and `width`. Unset, `feat` or
    the plain columns."""
    fill: Fill | None = None
    """A number, `mean` or `flag`, for the missing numbers of every feature. Unset, single numbers get a flag."""
    label: Annotated[list[Column], BeforeValidator(_as_list)] | None = None
    """A column, or several. Unset, `label`."""
    label_kind: LabelKind | None = None
    """Whether the label's values are classes or amounts. Unset, it is found."""
    label_separator: Separator | None = None
    """What divides the classes in a cell."""
    split: Column | None = None
    """A column. Unset, every `split*`, or masks such as `train_mask`; and `fold`."""
    time: Column | None = None
    """A column. Unset, `time`, or the only column of dates."""
    time_unit: TimeUnit | None = None
    """What times that are numbers count, since 1970."""
    time_format: str | None = None
    """How dates are spelled, as for `strptime`: `%d/%m/%Y`."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.path.startswith(("sqlite://", "postgresql://", "postgres://")):
            raise ValueError("a database is a `url`, with `table` or `query`, and no `path`")
        if self.path and (self.url or self.is_sql):
            raise ValueError("give either `path`, or `url` with `table` or `query`")
        if (self.table is not None and self.query is not None) or (self.url and not self.is_sql):
            raise ValueError("`url` goes with either `table` or `query`")
        return self

    @property
    def is_sql(self) -> bool:
        return self.table is not None or self.query is not None

    def override(self, other: Self) -> Self:
        """Returns it with the keys that `other` sets. A file replaces a database's table, and the other way round."""
        keys = {key: getattr(other, key) for key in other.model_fields_set}
        if other.path:
            keys |= {"url": None, "table": None, "query": None}
        elif other.is_sql:
            keys |= {"path": "", "url": other.url or self.url, "table": other.table, "query": other.query}
        return self.model_copy(update=keys)

    @property
    def origin(self) -> str:
        """Names where the rows come from, for messages."""
        return self.path or ("the query" if self.table is None else f"the table {self.table!r}")


class GraphTableConfig(TableConfig):
    id: Column | None = None
    """A column. Unset, `id` or, for graphs, `graph_id`."""


class NodeTableConfig(GraphTableConfig):
    graph: Column | None = None
    """In a set, the column of each node's graph. Unset, `graph_id`."""
    pos: Column | None = None
    """The column of positions. Unset, `pos`."""
    links: dict[str, str] = {}
    """Foreign keys: for each such column, the node type whose ids it holds, as in `{driverId: drivers}`."""
    inherit_time: bool = True
    """A row with no time takes the latest of the rows that its `links` point to."""


class EdgeTableConfig(TableConfig):
    src: Column | None = None
    """The column that messages flow from. Unset, `src`."""
    dst: Column | None = None
    """The column that they flow to. Unset, `dst`."""
    src_type: str | None = None
    """The sources' node type. Unset, the only one."""
    dst_type: str | None = None
    """The destinations' node type. Unset, the only one."""
    relation: Column | None = None
    """A column that divides the table into relations. Unset, `relation`."""
    weight: Column | None = None
    """A column. Unset, `weight`."""


Config = TypeVar("Config", bound=TableConfig)


class DataConfig(Section):
    dir: str | None = None
    """A folder of tables, in place of `data.nodes`, `data.edges` and `data.graphs`."""
    url: DatabaseUrl | None = None
    """The `url` of every table that has a `table` or a `query`. For `ugnn init`, the database to look at."""
    nodes: dict[str, NodeTableConfig] = {}
    edges: dict[str, EdgeTableConfig] = {}
    graphs: GraphTableConfig | None = None
    directed: bool = False
    """Add no reverse edges."""
    reverse: bool = False
    """With `data.directed`, keep the out-edges as relations of their own."""
    expander: int = Field(default=0, ge=0, le=64)
    """Add this many random cycles through all nodes, as the relation that `exphormer` needs."""
    dangling: Literal["error", "drop"] = "error"
    """What to do with an edge whose end is unknown or missing."""
    verbatim: bool = False
    """A text file's ids stay text, and similar classes are not refused."""
    fill: Fill | None = None
    """The `fill` of every table."""
    missing: Spellings | None = None
    """Further spellings of "no value" in every table, such as `[unknown, -1]`."""
    encoding: TextEncoding | None = None
    """The `encoding` of every table."""
    label_kind: LabelKind | None = None
    """The `label_kind` of every table."""
    time_unit: TimeUnit | None = None
    """The `time_unit` of every table."""
    time_format: str | None = None
    """The `time_format` of every table."""
    normalize: Literal["none", "row"] | None = None
    """`row` divides each row of features by the sum of its magnitudes. Unset, as in `data.like`, or `none`."""
    dtype: Literal["float32", "float16"] | None = None
    """Of the stored features. Unset, as in `data.like`, or `float32`."""
    like: str | None = None
    """A store whose encodings and classes to reuse."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        for key, table in self.tables.items():
            if self.dir is not None and (table.path or table.is_sql):
                raise ValueError("give either data.dir, or data.nodes and data.edges with their paths, not both")
            if self.dir is None and not table.path and not table.is_sql and not self.url:
                raise ValueError(f"{key}.path is required")
        if self.reverse and not self.directed:
            raise ValueError("data.reverse keeps the out-edges of a directed graph; set data.directed=true as well")
        return self

    @property
    def tables(self) -> dict[str, TableConfig]:
        """Returns every table that is named, by its key."""
        tables: dict[str, TableConfig] = {f"data.nodes.{name}": table for name, table in self.nodes.items()}
        tables |= {f"data.edges.{name}": table for name, table in self.edges.items()}
        return tables | ({"data.graphs": self.graphs} if self.graphs else {})

    def with_defaults(self, table: Config) -> Config:
        """Returns a table's config, with this section's value for each shared key that it leaves unset."""
        shared = ("fill", "missing", "encoding", "label_kind", "time_unit", "time_format")
        unset = [key for key in (*shared, *["url"] * table.is_sql) if getattr(table, key) is None]
        if table.time_format and "time_unit" in unset:  # Its own format goes before the others' unit.
            unset.remove("time_unit")
        return table.model_copy(update={key: getattr(self, key) for key in unset})

    @property
    def both_ways(self) -> bool:
        """Tells whether the store holds each edge in reverse too."""
        return self.reverse or not self.directed


class PartitionConfig(Section):
    parts: int = Field(default=8, ge=1, le=4096)
    """At least as many as you will have hosts."""
    memory: ByteSize = ByteSize(4 * 10**9)
    """For each host. Its ranks share it."""
    method: Literal["auto", "multilevel", "streaming", "hash"] = "auto"
    """`auto` is `multilevel` if that fits in memory, and otherwise `streaming`."""
    balance: Annotated[list[Balance], BeforeValidator(_as_list)] = ["nodes", "edges", "train"]
    """The loads to even out."""
    scratch: str | None = None
    """A folder on a local disk of each host. Unset, inside the store, or in the cache for a store at a URL."""
