"""Finds the columns that a table's config names, or that have the usual names."""

from partition.config import EdgeTableConfig, NodeTableConfig
from partition.errors import DataError
from partition.ingest.links import LINK
from partition.ingest.names import mask_split
from partition.ingest.sources import Pick, Source
from partition.ingest.tables import Table, fold_name
from partition.store.manifest import split_column

Picks = dict[str, list[Pick]]
"""For each field, the columns of a table that it is made of. The fields `feat/0`, `feat/1` ... make the features."""

MASKS = "masks"
"""The field of columns such as `train_mask`, which together make one split."""

INPUTS = ("relation", "weight", "pos", "time")


def pick_columns(source: Source, table: Table) -> Picks:
    """Finds the columns that the config names and, where it names none, those that have the usual names."""
    config = source.config
    is_edges = isinstance(config, EdgeTableConfig)
    picks: Picks = {}

    def pick_one(setting: str, usual: str) -> None:
        column = source.find(table, setting, getattr(config, setting), usual)
        if column is not None:
            picks[setting] = [column]

    for setting in ("src", "dst") if is_edges else ("id",):
        pick_one(setting, setting)
        if setting not in picks and not (source.links and config.id == ""):  # Such rows go by their numbers.
            raise source.make_missing_error(table, setting, setting)
    if is_edges:
        if picks["src"] == picks["dst"]:
            raise DataError(f"{source.key}.src and {source.key}.dst are the same column of {table.file}")
        pick_one("relation", "relation")
        pick_one("weight", "weight")
    elif config.split is None:
        fold = source.find(table, "split", None, "fold")
        if fold is not None:
            picks["fold"] = [fold]
    if isinstance(config, NodeTableConfig):
        pick_one("graph", "graph_id")
        pick_one("pos", "pos")
    if labels := source.find_labels(table):
        picks["label"] = labels
    pick_one("time", "time")
    splits = source.find_splits(table)
    picks |= {split_column(name): [column] for name, column in splits.items()}
    masks: list[Pick] = [at for at, name in enumerate(table.names or []) if mask_split(name)]
    if config.split is None and not splits and any(mask_split(table.name(int(at))) == 1 for at in masks):
        picks[MASKS] = masks
    picks |= {f"feat/{index}": [column] for index, (column, _) in enumerate(source.find_features(table))}
    _keep_roles_apart(source, table, picks)
    _pick_links(source, table, picks)
    return picks


def _pick_links(source: Source, table: Table, picks: Picks) -> None:
    """Adds the foreign keys. One may be the id too, where two tables have a row for each of the same things."""
    for name in source.links:
        column = source.find(table, "links", name, "")
        if column is None:
            raise source.make_missing_error(table, "links", name)
        if column in picks.get("label", []):
            raise DataError(f"{source.key}.links includes {name!r}, the label of {table.file}, which is never an input")
        for role in ("graph", "pos", "time"):
            if picks.get(role) == [column] and getattr(source.config, role) is None:
                del picks[role]
        picks[LINK + name] = [column]


def _keep_roles_apart(source: Source, table: Table, picks: Picks) -> None:
    """A column that the config names for one role is not also taken for what its name suggests."""
    config = source.config
    labels = picks.get("label", [])
    features = {name: column[0] for name, column in picks.items() if name.startswith("feat/")}
    for name, column in features.items():
        for role in ("id", "label"):
            if column in picks.get(role, []) and config.features is not None:
                shown = fold_name(table.name(column)) if isinstance(column, int) else column
                raise DataError(f"{source.key}.features includes the {role} column {shown!r} of {table.file}")
        if column in labels:
            del picks[name]
    for role in INPUTS:
        if role not in picks:
            continue
        if getattr(config, role) is None and picks[role][0] in [*features.values(), *labels]:
            del picks[role]
        elif picks[role][0] in labels:
            raise DataError(f'{source.key}.{role} is the label of {table.file}, which is never an input; set it to ""')
