"""Reads columns of times, and brings all those of a store into one unit."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition.config import TableConfig
from partition.errors import DataError
from partition.external.team import Team
from partition.ingest.arrow import as_integers, is_text, to_mask
from partition.ingest.cells import Cells
from partition.ingest.encoders import Encoder
from partition.ingest.missing import NO_VALUE, NUMBER, drop_missing
from partition.store.manifest import Times

OTHER_UNIT = 300
"""Times that are this many times as large as others are suspected of having another unit."""
LEAST_UNIX_TIME = 1e8
DAY_AND_MONTH = r"^\d{1,2}[-/.]\d{1,2}[-/.](\d{4}|\d\d)($|[ T,])"

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_MICROSECONDS = {"s": 10**6, "ms": 10**3, "us": 1}
_LAST_MICROSECOND = 253_402_300_800 * 10**6  # The end of the year 9999.
_MOST_COMPARED = 1 << 20
_DAYS = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d %Y", "%B %d %Y", "%a %d %b %Y")
_HOURS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S%z", " %H:%M:%S %z")
_CLEAR_FORMATS = [day + hour for hour in _HOURS for day in _DAYS]


@dataclass
class ParsedTimes:
    values: np.ndarray
    dated: bool
    """The values are microseconds since 1970, rounded down. Otherwise they are the user's own numbers."""
    nanoseconds: np.ndarray | int = 0
    """What the rounding took off."""

    def in_nanoseconds(self) -> np.ndarray:
        return self.values * 1000 + self.nanoseconds


def parse_times(cells: Cells, config: TableConfig, key: str) -> ParsedTimes:
    """Reads a batch of times. A date without a zone is taken as UTC. `key` is where the config holds the table."""
    needed = f'a time is needed ({key}.time names another column, and "" none)'
    values = cells.use_decimal_points()
    cells.refuse(values.is_null(nan_is_null=True), needed)
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        return _convert_timestamps(values)
    if is_text(values):
        cells.refuse(pc.is_in(pc.utf8_lower(values), pa.array(NO_VALUE, values.type)), needed)
        if pc.match_substring_regex(values, NUMBER).false_count:
            return _parse_text(cells, values, config.time_format, key)
        values = as_integers(values)
    elif pa.types.is_duration(values.type):
        values = values.cast(pa.duration("us"), safe=False).cast(pa.int64())
    elif not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        raise cells.make_type_error(needed)
    if config.time_unit is None and re.fullmatch(r"(%\w)+", config.time_format or ""):  # As in 20200131.
        return _parse_text(cells, cells.values.cast(pa.large_string()), config.time_format, key)
    numbers = values.cast(pa.int64() if pa.types.is_integer(values.type) else pa.float64(), safe=False).to_numpy()
    cells.refuse(~np.isfinite(numbers), needed)
    if numbers.dtype.kind == "f" and ((numbers == np.round(numbers)) & (np.abs(numbers) < 2**53)).all():
        numbers = numbers.astype(np.int64)
    return _convert_unit(cells, numbers, config.time_unit, key) if config.time_unit else ParsedTimes(numbers, False)


def _convert_timestamps(values: pa.Array) -> ParsedTimes:
    if pa.types.is_timestamp(values.type) and values.type.unit == "ns":
        microseconds, rest = np.divmod(values.cast(pa.int64()).to_numpy(), 1000)
        return ParsedTimes(microseconds, True, rest)
    return ParsedTimes(values.cast(pa.timestamp("us"), safe=False).cast(pa.int64()).to_numpy(), True)


def _convert_unit(cells: Cells, numbers: np.ndarray, unit: str, key: str) -> ParsedTimes:
    scale = _MICROSECONDS.get(unit, 1e-3)
    cells.refuse(np.abs(numbers * float(scale)) > _LAST_MICROSECOND, f"that is no date in {unit}; set {key}.time_unit")
    if unit == "ns":
        microseconds, rest = np.divmod(numbers, 1000)
        return ParsedTimes(microseconds.astype(np.int64), True, rest.astype(np.int64))
    whole, fraction = np.divmod(numbers, 1)
    return ParsedTimes(whole.astype(np.int64) * scale + np.round(fraction * scale).astype(np.int64), True)


def _parse_text(cells: Cells, text: pa.Array, time_format: str | None, key: str) -> ParsedTimes:
    parsed = _parse_iso(text) if time_format is None else None
    if parsed:
        return parsed
    coded = text.dictionary_encode()
    formats = [time_format] if time_format else list(_CLEAR_FORMATS)
    dates = []
    for word in coded.dictionary.to_pylist():
        date = _parse_date(word if time_format else word.replace(",", ""), formats)
        if date is None:
            parsed = _parse_iso(text) if time_format else None  # `data.time_format` may be meant for other tables.
            if parsed:
                return parsed
            cells.refuse(pc.equal(text, word), _explain_bad_date(word, time_format, key))
        else:
            dates.append(date)
    if len({date.tzinfo is None for date in dates}) > 1:
        raise DataError(f"{cells.where} has times with a zone and times without; give all of them one")
    microseconds = [(date.replace(tzinfo=date.tzinfo or UTC) - _EPOCH) // _MICROSECOND for date in dates]
    return ParsedTimes(np.array(microseconds, np.int64)[coded.indices.to_numpy()], True)


def _parse_iso(text: pa.Array) -> ParsedTimes | None:
    text = pc.replace_substring_regex(text, r" ?(UTC|GMT)$", "Z")
    zone = "UTC" if pc.match_substring_regex(text, r":.*(Z|[-+][\d:]+)$").true_count else None
    unit = "ns" if pc.match_substring_regex(text, r"\.\d{7}").true_count else "us"
    try:
        return _convert_timestamps(text.cast(pa.timestamp(unit, zone)))
    except pa.ArrowInvalid:
        return None


def _parse_date(word: str, formats: list[str]) -> datetime | None:
    """Tries each format, and moves the one that fits to the front, where the next word will meet it first."""
    for place, time_format in enumerate(formats):
        try:
            date = datetime.strptime(word, time_format)
        except (ValueError, re.error):
            continue
        formats.insert(0, formats.pop(place))
        return date
    return None


def _explain_bad_date(word: str, time_format: str | None, key: str) -> str:
    if time_format:
        return f"that is no date in the format {time_format!r}; set {key}.time_format"
    if re.match(DAY_AND_MONTH, word):
        return f"the day or the month may come first; set {key}.time_format, as in %d/%m/%Y or %m/%d/%Y"
    return f'times are numbers or dates; set {key}.time_format, or {key}.time to another column or to ""'


class TimeEncoder(Encoder):
    """Encodes times as int64, or float64 where the user's numbers have fractions, after `settle_unit`."""

    def __init__(self, config: TableConfig, key: str) -> None:
        self.config = config
        self.key = key
        self.where = ""
        self.dated = self.in_nanoseconds = self.has_nanoseconds = self.has_numbers = False
        self.first = np.inf
        self.last = -np.inf
        self._instants: list[np.ndarray] | None = [np.empty(0, np.int64)]
        """This rank's dates in nanoseconds, or None where the distinct ones are too many to keep."""
        self._num_instants = 0
        self._dtype = np.dtype(np.int64)

    @property
    def magnitude(self) -> float:
        return max(abs(self.first), abs(self.last))

    def measure(self, cells: Cells) -> None:
        """Takes in a batch. Every batch of every table comes before `settle_unit`."""
        times = parse_times(cells, self.config, self.key)
        self._take_in(
            where=cells.where,
            dated=times.dated,
            first=times.values.min().item(),
            last=times.values.max().item(),
            dtype=times.values.dtype.str,
            has_nanoseconds=bool(np.any(times.nanoseconds)),
            has_numbers=bool(re.match(NUMBER, str(cells.values[0].cast(pa.large_string())))),
        )
        if times.dated:
            self._keep_instants(times.in_nanoseconds())

    def _take_in(
        self, where: str, dated: bool, first: float, last: float, dtype: str, has_nanoseconds: bool, has_numbers: bool
    ) -> None:
        if self.where and dated != self.dated:
            raise DataError(f"{where} mixes dates and numbers; set {self.key}.time_unit to s, ms, us or ns")
        self.where = self.where or where
        self.dated = dated
        self.first = min(self.first, first)
        self.last = max(self.last, last)
        self._dtype = np.promote_types(self._dtype, dtype)
        self.has_nanoseconds |= has_nanoseconds
        self.has_numbers |= has_numbers

    def merge(self, team: Team) -> None:
        names = ("where", "dated", "first", "last", "has_nanoseconds", "has_numbers")
        measured = team.gather_json({name: getattr(self, name) for name in names} | {"dtype": self._dtype.str})
        self.where = ""
        for findings in measured:
            if findings["where"]:
                self._take_in(**findings)

    def _keep_instants(self, instants: np.ndarray) -> None:
        """Repeats are removed only now and then, or each small file would cost a sort of all."""
        if self._instants is not None:
            self._instants.append(instants)
            self._num_instants += len(instants)
            if self._num_instants > 2 * _MOST_COMPARED:
                self._drop_repeated_instants()

    def _drop_repeated_instants(self) -> None:
        if self._instants is not None:
            distinct = _sort_distinct(np.concatenate(self._instants))
            self._instants = [distinct] if len(distinct) <= _MOST_COMPARED else None
            self._num_instants = len(distinct)

    def gather_instants(self, team: Team) -> np.ndarray | None:
        """Returns all ranks' distinct dates in nanoseconds, or None where they are too many to keep. Collective."""
        self._drop_repeated_instants()
        if team.any(self._instants is None):
            return None
        (own,) = self._instants or []
        for rank in range(team.size):  # One at a time, so that memory does not grow with the ranks.
            self._keep_instants(team.concatenate(own if rank == team.rank else own[:0]))
        self._drop_repeated_instants()
        return self._instants[0] if self._instants else None

    def encode(self, *cells: Cells) -> np.ndarray:
        times = parse_times(cells[0], self.config, self.key)
        return times.in_nanoseconds() if self.in_nanoseconds else times.values.astype(self._dtype)

    def describe(self, first: float, last: float) -> Times:
        dated = self.dated and not self.in_nanoseconds
        return Times(dated=dated, first=first, last=last, nanoseconds=self.in_nanoseconds or None)


def _sort_distinct(values: np.ndarray) -> np.ndarray:
    values = np.sort(values)
    return values[np.r_[True, values[1:] != values[:-1]][: len(values)]]


def choose_no_time(dtype: np.dtype) -> np.generic:
    """Returns what stands for "no time" while a store is built. It is earlier than every time."""
    return dtype.type(-np.inf if dtype.kind == "f" else np.iinfo(dtype).min)


class OptionalTimeEncoder(TimeEncoder):
    """For a table with links, whose rows may lack a time and inherit one later."""

    def measure(self, cells: Cells) -> None:
        is_filled = self._find_filled(cells)
        if is_filled.any():
            super().measure(cells.select(is_filled))

    def encode(self, *cells: Cells) -> np.ndarray:
        is_filled = self._find_filled(cells[0])
        times = np.full(len(is_filled), choose_no_time(self._dtype))
        if is_filled.any():
            times[is_filled] = super().encode(cells[0].select(is_filled))
        return times

    def _find_filled(self, cells: Cells) -> np.ndarray:
        return to_mask(drop_missing(cells.values, keep_places=True).is_valid())


def settle_unit(columns: list[TimeEncoder], like: Times | None, team: Team) -> None:
    """Refuses columns that may be in different units. Keeps nanoseconds where microseconds would merge two times."""
    dates = [column for column in columns if column.dated]
    numbers = sorted((column for column in columns if not column.dated), key=lambda column: column.magnitude)
    if numbers and (dates or (like and like.since_1970)):
        raise DataError(
            f"{numbers[0].where} has times that are numbers, and {dates[0].where if dates else 'data.like'} has dates; "
            f"set data.time_unit or {numbers[0].key}.time_unit to s, ms, us or ns since 1970"
        )
    if dates and like and not like.since_1970:
        raise DataError(f"{dates[0].where} has dates, and the times of data.like are numbers with no `time_unit`")
    _check_magnitudes([column for column in numbers if column.magnitude])
    latest = max((column.magnitude for column in dates), default=0)
    for column in dates if latest > LEAST_UNIX_TIME * 10**6 else []:
        if column.has_numbers and 0 < OTHER_UNIT * column.magnitude < latest:
            raise DataError(
                f"in {column.config.time_unit}, {column.where} ends early in 1970, long before the other times; "
                f"set {column.key}.time_unit to its own unit, or save it as dates"
            )
    keep = bool(like.nanoseconds) if like else _would_merge(dates, team)
    for column in dates:
        if keep and column.magnitude * 1000 >= 2**63:
            raise DataError(f"{column.where} has dates outside the years 1678 to 2261, beside others in nanoseconds")
        column.in_nanoseconds = keep


def _check_magnitudes(rising: list[TimeEncoder]) -> None:
    for column in rising:
        if column.first > LEAST_UNIX_TIME and column.last > OTHER_UNIT * column.first:
            raise DataError(
                f"{column.where} runs from {column.first} to {column.last}, so it seems to mix units; "
                f"bring its rows into one, or set {column.key}.time_unit if they are"
            )
    if rising and rising[-1].magnitude > OTHER_UNIT * rising[0].magnitude:
        small, large = rising[0], rising[-1]
        raise DataError(
            f"the times in {small.where} run to {small.last}, and those in {large.where} to {large.last}, so their "
            f"units may differ; set {small.key}.time_unit and {large.key}.time_unit to s, ms, us or ns"
        )


def _would_merge(dates: list[TimeEncoder], team: Team) -> bool:
    """Tells whether rounding to microseconds may make two different times equal."""
    if not any(column.has_nanoseconds for column in dates):
        return False
    kept = [instants for column in dates if (instants := column.gather_instants(team)) is not None]
    return len(kept) < len(dates) or bool((np.diff(np.unique(np.concatenate(kept)) // 1000) == 0).any())
