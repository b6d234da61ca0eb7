"""Channels that range over chains of relations."""

from typing import Annotated, Literal

from pydantic import Field

from unified.errors import LayerError
from unified.graph import RelationKey, Schema
from unified.graph.paths import ANY_RELATION, Path, find_path, list_all_paths, list_atomic_routes, list_round_trips
from unified.slots.channels.base import Channels
from unified.slots.filling import Shape
from unified.slots.registry import Count, filling

Steps = Annotated[int, Field(ge=1, le=8)]
NamedPaths = Annotated[list[Annotated[list[str], Field(min_length=1, max_length=8)]], Field(min_length=1)]


class AlongPaths(Channels):
    """Each of `paths` stands where a relation would: it has `count` channels, and its own propagation and message."""

    by_relation = True
    paths: tuple[Path, ...]

    def relations(self, schema: Schema) -> list[RelationKey]:
        return [path[-1] for path in self.paths]


@filling("channels", "meta_paths")
class MetaPaths(AlongPaths):
    """One channel for each meta-path into a row's type, or with `heads`, `model.heads`.

    `paths` lists them, each as its relations from source to destination. Or it takes them from the schema: the
    `round_trips`, such as movie-actor-movie; `all` of up to `longest` relations; or the `atomic_routes` of a database,
    which pass through each table that has several foreign keys.
    """

    offers = frozenset({"meta_paths", "paths", "views"})

    def __init__(
        self,
        shape: Shape,
        *,
        paths: Literal["round_trips", "all", "atomic_routes"] | NamedPaths,
        longest: Steps = 2,
        heads: bool = False,
    ) -> None:
        super().__init__()
        self.count = shape.heads if heads else 1
        if not isinstance(paths, str):
            self.paths = tuple(find_path(names, shape.schema) for names in paths)
        elif paths == "all":
            self.paths = tuple(list_all_paths(shape.schema, longest))
        else:
            self.paths = tuple((list_round_trips if paths == "round_trips" else list_atomic_routes)(shape.schema))
        if not self.paths:
            raise LayerError("the channels `meta_paths` need a graph that has relations")

    def count_views(self, schema: Schema, ntype: str) -> int:
        return sum(path[-1][2] == ntype for path in self.paths)


@filling("channels", "mixed_paths")
class MixedPaths(AlongPaths):
    """`count` paths of `steps` steps, each of which may follow several relations. By default, `model.heads` paths.

    With `every_step`, what has arrived after each step is a channel too.
    """

    offers = frozenset({"mixed_paths", "paths", "views"})

    def __init__(self, shape: Shape, *, steps: Steps, count: Count | None = None, every_step: bool = False) -> None:
        super().__init__()
        self.count = count or shape.heads
        self.paths = ((ANY_RELATION,) * steps,)
        self.num_views = steps if every_step else 1

    def count_views(self, schema: Schema, ntype: str) -> int:
        return self.num_views
