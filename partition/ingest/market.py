"""A sparse matrix in Matrix Market's format, as a table of edges from its rows to its columns."""

import io

import pyarrow as pa
import pyarrow.compute as pc

from partition.config import TableConfig
from partition.errors import DataError
from partition.files.location import Location
from partition.ingest.files import open_content
from partition.ingest.tables import Batches, Table
from partition.ingest.text import TextTable

BANNER = b"%%MatrixMarket"


class MatrixMarketTable(Table):
    """Ids count from 1, as in the file. It is streamed, where SciPy's reader would hold all of it."""

    file: Location
    is_text = True
    is_counted = False

    def __init__(self, file: Location, key: str) -> None:
        with open_content(file) as (content, _):
            lines = enumerate(io.TextIOWrapper(content, "latin-1"), 1)
            banner = next(lines)[1].lower().split()
            skip, size = next(((n, line.split()) for n, line in lines if line.strip() and line[0] != "%"), (0, []))
        is_real = "coordinate" in banner and not {"complex", "skew-symmetric"} & set(banner)
        if not (is_real and len(size) == 3 and all(map(str.isdigit, size))):
            raise DataError(f"{file} is not a Matrix Market file of real coordinates, with its size on a line")
        self._entries = TextTable(file, TableConfig(header=False, skip=skip), key)
        self._is_symmetric = "symmetric" in banner
        self._count = int(size[2])
        self.file = file
        self.shape = (int(size[0]), int(size[1]))
        self.width = min(max(self._entries.width, 2), 3)
        self.names = ["src", "dst", "weight"][: self.width]
        self.rows = self._count * (1 + self._is_symmetric)

    def batches(self, positions: list[int], rows: int) -> Batches:
        count = 0
        for columns in self._entries.batches(list(range(self.width)), rows):
            count += len(columns[0])
            if self._is_symmetric:  # The file has one triangle.
                is_off_diagonal = pc.not_equal(*columns[:2])
                mirrored = [columns[1], columns[0], *columns[2:]]
                pairs = zip(columns, mirrored, strict=True)
                columns = [pa.concat_arrays([listed, other.filter(is_off_diagonal)]) for listed, other in pairs]
            yield [columns[position] for position in positions]
        if count != self._count:
            raise DataError(f"{self.file} has {count:,} entries, and its size line says {self._count:,}")
