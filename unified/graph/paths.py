"""Meta-paths: chains of relations, and the ones that a schema suggests."""

from collections.abc import Sequence
from itertools import pairwise

from unified.errors import LayerError
from unified.graph.core import EXPANDER, REVERSE, RelationKey, Schema

Path = tuple[RelationKey, ...]
"""The relations that a message walks along, from its source to its destination."""

ANY_RELATION: RelationKey = ("", "", "")
"""A step of a path that may follow every relation."""
MAX_PATHS = 256


def find_relation(name: str, schema: Schema, key: str) -> RelationKey:
    """Looks a relation up by its name, or by source type, name and destination type with `__` between them.

    `key` says in an error where the name was given.
    """
    matches = [relation for relation in schema.relations if name in (relation[1], "__".join(relation))]
    if len(matches) != 1:
        known = ", ".join("__".join(relation) for relation in schema.relations)
        raise LayerError(f"{key}: {name!r} names {len(matches)} of the graph's relations, which are {known}")
    return matches[0]


def find_path(names: Sequence[str], schema: Schema) -> Path:
    """Returns the path along the relations of these names."""
    path = tuple(find_relation(name, schema, "the channels `meta_paths`") for name in names)
    for earlier, later in pairwise(path):
        if earlier[2] != later[0]:
            raise LayerError(
                f"the meta-path [{', '.join(names)}] is no chain: {earlier[1]!r} ends at {earlier[2]!r}, and "
                f"{later[1]!r} starts at {later[0]!r}"
            )
    return path


def reverse_of(relation: RelationKey) -> RelationKey:
    """Returns the key under which a store has the same edges the other way round, if it has them."""
    src_type, name, dst_type = relation
    return dst_type, name.removeprefix(REVERSE) if name.startswith(REVERSE) else REVERSE + name, src_type


def number_undirected(relations: Sequence[RelationKey]) -> list[int]:
    """Numbers the relations from 0, so that each shares its number with its reverse."""
    numbers: dict[RelationKey, int] = {}
    return [numbers.setdefault(min(relation, reverse_of(relation)), len(numbers)) for relation in relations]


def list_round_trips(schema: Schema) -> list[Path]:
    """Returns the paths that leave a type and come back along one relation, such as movie-actor-movie.

    The way out is the relation's reverse or, if the graph lacks that, any relation that leads the other way. A relation
    within one type is also a path by itself, and so is one with no way out.
    """
    relations = _list_given_relations(schema)
    paths: list[Path] = []
    for relation in relations:
        src_type, _, dst_type = relation
        if reverse_of(relation) in relations:
            ways_out = [reverse_of(relation)]
        elif src_type == dst_type:
            ways_out = [relation]
        else:
            ways_out = [other for other in relations if (other[0], other[2]) == (dst_type, src_type)]
        if src_type == dst_type or not ways_out:
            paths.append((relation,))
        paths += [(way_out, relation) for way_out in ways_out]
    return paths


def list_all_paths(schema: Schema, longest: int) -> list[Path]:
    """Returns every path of at most `longest` relations, the shorter first."""
    relations = _list_given_relations(schema)
    latest: list[Path] = [(relation,) for relation in relations]
    paths = list(latest)
    for _ in range(longest - 1):
        latest = [(*path, relation) for path in latest for relation in relations if path[-1][2] == relation[0]]
        paths += latest
        if len(paths) > MAX_PATHS:
            raise LayerError(
                f"the graph has over {MAX_PATHS} meta-paths of up to {longest} relations; lower the option `longest` "
                "of the channels `meta_paths`, or list some as its `paths`"
            )
    return paths


def list_atomic_routes(schema: Schema) -> list[Path]:
    """Returns the routes between the tables of a database, where each relation but a reverse is a foreign key.

    A table with several keys is a junction. What it sends along one key comes through it from each of its other keys.
    Every other relation is a route by itself.
    """
    relations = _list_given_relations(schema)
    keys = [relation for relation in relations if not relation[1].startswith(REVERSE)]
    routes: list[Path] = []
    for relation in relations:
        others = [key for key in keys if relation in keys and key != relation and key[0] == relation[0]]
        through = [(reverse_of(key), relation) for key in others if reverse_of(key) in relations]
        routes += through or [(relation,)]
    return routes


def _list_given_relations(schema: Schema) -> list[RelationKey]:
    return [relation for relation in schema.relations if relation[1] != EXPANDER]
