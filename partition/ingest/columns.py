"""Completes a table's config: guesses from their names and first rows what the other columns are for."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.config import EdgeTableConfig, Encode, FeatureConfig
from partition.errors import DataError
from partition.ingest.arrow import is_text, simplify, to_mask
from partition.ingest.cells import Cells
from partition.ingest.features.guess import (
    explain_unfit_dates,
    guess_named_encoding,
    guess_plain_encoding,
)
from partition.ingest.keys import guess_ends, guess_id
from partition.ingest.labels import MAX_CLASSES, NAME_SHARE
from partition.ingest.missing import drop_missing, null_missing
from partition.ingest.names import LABEL_NAMES, explain_unfit_name, is_time_name, split_words
from partition.ingest.picks import INPUTS, Picks, pick_columns
from partition.ingest.sample import (
    SAMPLE_ROWS,
    Content,
    as_numbers,
    classify_content,
    column_at,
    find_label_copies,
    gaps_tell_label,
    read_sample,
)
from partition.ingest.sources import Pick, Source
from partition.ingest.tables import fold_name
from partition.ingest.times import LEAST_UNIX_TIME
from partition.store.manifest import Schema

_UNFIT: dict[Content, str] = {
    "empty": "its first rows are empty",
    "text": "its text seldom repeats, and has few words",
    "other": "its type cannot be a feature",
}
_COPY = "it repeats the label"
_LEAST_NAMES = 5


@dataclass
class Guesses:
    """What a table's config leaves open."""

    source: Source
    """The source, with the guesses in its config."""
    keys: dict[str, Any] = field(default_factory=dict)
    left_out: dict[int, str] = field(default_factory=dict)
    """Why each unused column of the first table is not used."""
    sample: dict[int, Cells] = field(default_factory=dict)

    def set(self, **keys: Any) -> None:
        self.keys |= keys
        self.source = replace(self.source, config=self.source.config.model_copy(update=keys))

    def find_unused(self) -> list[int]:
        table = self.source.tables[0]
        used = {column for columns in pick_columns(self.source, table).values() for column in columns}
        return [at for at in range(table.width) if at not in used and at not in self.left_out]


def guess_columns(source: Source, like: Schema | None = None) -> Guesses:
    """Completes a table's config from its first file. `like` describes the same table in an earlier store."""
    guesses = Guesses(source)
    if not source.tables:
        return guesses
    guesses.set(**(guess_ends(source) if isinstance(source.config, EdgeTableConfig) else guess_id(source)))
    if not (like and like.label):
        _drop_display_names(guesses)
    _drop_clock_times(guesses)
    if like and source.config.features is None:
        _follow_features(guesses, like)
    if not like:
        _guess_named_encodings(guesses)
    guesses.sample = read_sample(source, guesses.find_unused())
    contents = {at: classify_content(cells) for at, cells in guesses.sample.items()}
    if contents:
        _guess_time(guesses, contents)
    if source.find_labels(source.tables[0]):
        _drop_copied_inputs(guesses)
    if contents:
        _guess_features(guesses, contents)
    return guesses


def _drop_display_names(guesses: Guesses) -> None:
    """Leaves out a `label` that rows hardly ever share: Gephi and Cytoscape call a node's name its label."""
    source = guesses.source
    labels = source.find_labels(source.tables[0])
    if source.config.label is not None or source.config.label_kind or source.config.label_separator or not labels:
        return
    (cells,) = read_sample(source, [int(labels[0])]).values()
    words = drop_missing(cells.values)
    if is_text(words) and len(words.unique()) == len(words) >= _LEAST_NAMES and classify_content(cells) == "text":
        is_listed = words[0].as_py().startswith("[")
        if not is_listed and not _repeats_later(source):
            guesses.set(label=[""])
            guesses.left_out[int(labels[0])] = "it is a name, since hardly any rows share it"


def _repeats_later(source: Source) -> bool:
    """Tells whether a label repeats as classes do, though it does not in the first rows. Classes may take turns."""
    distinct: set[str] = set()
    num_labels = 0
    for table in source.tables:
        positions = [at for at in source.find_labels(table) if isinstance(at, int)]
        for (column,) in table.batches(positions, MAX_CLASSES) if positions else []:
            words = drop_missing(null_missing(simplify(column), source.config.missing))
            distinct.update(map(str, words.to_pylist()))
            num_labels += len(words)
            if len(distinct) > MAX_CLASSES:
                return False
            if len(distinct) < NAME_SHARE * num_labels:
                return True
    return False


def _drop_clock_times(guesses: Guesses) -> None:
    """In a table with links, passes over a `time` such as 1:34:50.6, which is a duration or a time of day."""
    source = guesses.source
    at = source.find(source.tables[0], "time", None, "time") if source.links and source.config.time is None else None
    if not isinstance(at, int):
        return
    sample = read_sample(source, list(range(source.tables[0].width)))
    if not holds_clock_times(sample[at]):
        return
    dates = [other for other in guesses.find_unused() if holds_times(sample[other], classify_content(sample[other]))]
    if len(dates) > 1:
        raise _make_several_times_error(source, dates)
    guesses.set(time=column_at(source.tables[0], dates[0]) if dates else "")
    guesses.left_out[at] = "it holds durations or times of day"


def holds_clock_times(cells: Cells) -> bool:
    """Tells whether a column holds durations or times of day, which have colons and no date."""
    values = drop_missing(cells.values)
    if not is_text(values):
        return pa.types.is_time(values.type)
    num_clocks = pc.match_substring_regex(values, r"^[-+]?\d+(:\d\d?)*(\.\d+)?$").true_count
    return 2 * num_clocks > len(values) and pc.match_substring(values, ":").true_count > 0


def _make_several_times_error(source: Source, columns: list[int]) -> DataError:
    table = source.tables[0]
    return DataError(
        f"{table.file} has several columns of times ({', '.join(map(table.name, columns)):.200}); set "
        f'{source.key}.time to the one from which a row is known, or to "" for none'
    )


def _follow_features(guesses: Guesses, like: Schema) -> None:
    """Takes for features the columns that the earlier store did."""
    table = guesses.source.tables[0]
    names = [fold_name(table.name(at)) for at in range(table.width)]
    wanted = [encoding.column for encoding in like.features.encodings] if like.features else []
    if wanted or "feat" not in names:
        positions = [names.index(name) for name in wanted if name in names]
        guesses.set(features=[FeatureConfig(column=column_at(table, at)) for at in positions])


def _guess_named_encodings(guesses: Guesses) -> None:
    """Gives each column that `features` names with no `encode` the one that fits its type."""
    source = guesses.source
    table = source.tables[0]
    features = source.find_features(table) if source.config.features else []
    open_columns = [at for at, feature in features if isinstance(at, int) and feature.encode is None]
    sample = read_sample(source, list(dict.fromkeys(open_columns)))
    encodings: dict[Pick, Encode] = {
        at: guess_named_encoding(cells, classify_content(cells)) for at, cells in sample.items()
    }
    if set(encodings.values()) <= {"number"}:
        return
    completed = []
    for at, feature in features:
        encode = feature.encode or encodings.get(at)
        if feature.fill is not None and encode != "duration":
            encode = "number"
        column = column_at(table, at) if isinstance(at, int) else at
        completed.append(feature.model_copy(update={"column": column, "encode": encode}))
    guesses.set(features=completed)


def holds_times(cells: Cells, content: Content) -> bool:
    """Tells whether a column holds dates, or numbers that its name and size show to be points in time."""
    if content == "dates":
        return True
    numbers = as_numbers(cells) if content == "numbers" else None
    if numbers is None:
        return False
    suggests_time = {"time", "date", "created", "updated", "epoch", "t", "when"} & set(split_words(cells.name))
    return is_time_name(cells.name) or (bool(suggests_time) and np.median(numbers) > LEAST_UNIX_TIME)


def _guess_time(guesses: Guesses, contents: dict[int, Content]) -> None:
    """Takes a lone column of dates for the time: to ignore it, or to make it a feature, would let the future in."""
    source = guesses.source
    table = guesses.source.tables[0]
    time_columns = [at for at, content in contents.items() if holds_times(guesses.sample[at], content)]
    if time_columns and source.config.time is None and "time" not in pick_columns(source, table):
        if len(time_columns) > 1:
            raise _make_several_times_error(source, time_columns)
        guesses.set(time=column_at(table, time_columns.pop()))
    time = pick_columns(guesses.source, table).get("time", [None])[0]
    row_times = read_sample(source, [time])[time] if time_columns and isinstance(time, int) else None
    for at in time_columns:
        cells = guesses.sample[at]
        if contents[at] != "dates" or isinstance(time, str):
            guesses.left_out[at] = "it holds times, and is not the table's time"
        elif reason := explain_unfit_dates(cells, row_times, guesses.source):
            guesses.left_out[at] = reason


def _find_copies(source: Source, candidates: list[int], exactly: bool = False) -> set[int]:
    labels = [at for at in source.find_labels(source.tables[0]) if isinstance(at, int)]
    return {at for label in labels for at in find_label_copies(source, label, candidates, exactly)}


def _drop_copied_inputs(guesses: Guesses) -> None:
    """Leaves out a guessed relation, weight, position or time that repeats the label."""
    source = guesses.source
    picks = pick_columns(source, source.tables[0])
    for role in INPUTS:
        at = picks.get(role, [None])[0]
        is_guessed = isinstance(at, int) and (role in guesses.keys or getattr(source.config, role) is None)
        if isinstance(at, int) and is_guessed and _find_copies(source, [at], exactly=role == "time"):
            guesses.set(**{role: ""})
            guesses.left_out[at] = _COPY


def _explain_no_features(source: Source, picks: Picks) -> str | None:
    """Says why none of a table's plain columns is a feature, if none is."""
    if source.config.features is not None:
        return "it is not among `features`"
    if "feat/0" in picks:
        return "the table has `feat`; `features` can name both"
    if isinstance(source.config, EdgeTableConfig) and "label" not in picks:
        return "edges without labels take only the `features` that are named"
    if source.tables[0].names is None and source.config.label is None:
        return "the table has no header; `features` and `label` take positions"
    return None


def _guess_features(guesses: Guesses, contents: dict[int, Content]) -> None:
    """Takes each unused plain column for a feature, and records why each other one is left out."""
    source = guesses.source
    table = guesses.source.tables[0]
    picks = pick_columns(source, table)
    common_reason = _explain_no_features(source, picks)
    features: dict[int, Encode] = {}
    # Beside such an `x`, a column `y` is a coordinate and no label.
    has_scalar_x = any(
        fold_name(cells.name) == "x" and as_numbers(cells) is not None for cells in guesses.sample.values()
    )
    for at in guesses.find_unused():
        name = table.name(at)
        cells = guesses.sample[at]
        encode = None if common_reason else guess_plain_encoding(cells, contents[at], source)
        reason = explain_unfit_name(name, is_free_text=encode == "text") if table.names else None
        if fold_name(name) in INPUTS and getattr(source.config, fold_name(name), None) is not None:
            reason = f"`{fold_name(name)}` names another column, or none"
        if (
            "label" not in picks
            and fold_name(name) in LABEL_NAMES[:-1]
            and not (has_scalar_x and fold_name(name) == "y")
        ):
            reason = "it is named like a label; `label` can name it"
        if reason or encode is None:
            guesses.left_out[at] = reason or common_reason or _UNFIT[contents[at]]
        elif contents[at] == "categories" and _is_constant(guesses.sample[at].values, source):
            guesses.left_out[at] = "it has one value"
        else:
            features[at] = encode
    copies = _find_copies(source, list(features))
    guesses.left_out |= dict.fromkeys(copies, _COPY)
    telling = _find_telling_gaps(guesses, [at for at in features if at not in copies])
    guesses.left_out |= dict.fromkeys(telling, "it is missing for exactly one of the label's classes")
    copies |= telling
    configs = [
        FeatureConfig(column=column_at(table, at), encode=None if encode == "number" else encode)
        for at, encode in features.items()
        if at not in copies
    ]
    if configs:
        guesses.set(features=configs)


def _find_telling_gaps(guesses: Guesses, candidates: list[int]) -> set[int]:
    """Returns the columns that give the label away by being empty, as a cancellation's fee does."""
    source = guesses.source
    has_gaps = {at: ~to_mask(drop_missing(guesses.sample[at].values, keep_places=True).is_valid()) for at in candidates}
    has_gaps = {at: gaps for at, gaps in has_gaps.items() if gaps.any()}
    positions = [at for at in source.find_labels(source.tables[0]) if isinstance(at, int)] if has_gaps else []
    labels = read_sample(source, positions).values()
    return {at for at, gaps in has_gaps.items() if any(gaps_tell_label(gaps, cells.values) for cells in labels)}


def _is_constant(values: pa.Array, source: Source) -> bool:
    is_whole = len(source.tables) == 1 and source.tables[0].rows <= min(SAMPLE_ROWS, len(values) + 2)
    return is_whole and len(values.unique()) == 1
