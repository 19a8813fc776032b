"""Reads CSV and TSV."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterator

from heddle.data.files import DataFile
from heddle.data.messages import BadInputError
from heddle.data.readers import text
from heddle.data.readers.ambiguity import Ambiguities, Row
from heddle.data.readers.tables import TITLE_ROWS, Columns, Header, Record, no_header

DELIMITERS = "\t,;|"
NO_DELIMITER = text.INVALID  # In a table of one column, no character needs quotes.
QUOTED_CELL = re.compile(r'("[^"]*")+')

csv.field_size_limit(2**31 - 1)


class QuotingError(BadInputError):
    """A row breaks the rules for quotes."""


def first_row(lines: list[str], delimiter: str) -> list[str]:
    return next(csv.reader(lines, delimiter=delimiter), [])


class Table:
    """A file whose header has been found."""

    def __init__(self, file: DataFile, columns: Columns) -> None:
        top = list(itertools.islice(text.lines(file), TITLE_ROWS))
        for titles, delimiter in itertools.product(range(len(top)), DELIMITERS):
            if columns.shape_in(names := first_row(top[titles:], delimiter)):
                break
        else:
            raise no_header(f"{file}:1", "".join(top).strip().partition("\n")[0], columns)
        above = [first_row([line], delimiter) for line in top[:titles]]
        self.file, self.titles = file, titles
        self.header = Header(f"{file}:{titles + 1}", names, columns, above)
        self.delimiter = delimiter if len(names) > 1 else NO_DELIMITER
        self.keeps_spaces = columns.keeps_spaces and not self.header.is_spaced
        self.is_quoted = self.follows_quoting()

    def rows(self, is_quoted: bool) -> Iterator[Row]:
        """The header's row, and all below it."""
        source: list[str] = []

        def lines() -> Iterator[str]:
            for line in itertools.islice(text.lines(self.file), self.titles, None):
                source.append(line)
                yield line

        line = self.titles + 1
        try:
            for cells in csv.reader(
                lines(),
                delimiter=self.delimiter,
                quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
                skipinitialspace=not self.keeps_spaces,
                strict=True,
            ):
                yield Row(f"{self.file}:{line}", cells, source)
                line, source = line + len(source), []
        except csv.Error as error:
            fault = f"a quote in this row is not closed, or not doubled ({error})"
            raise QuotingError(f"{self.file}:{line}: {fault}") from error

    def follows_quoting(self) -> bool:
        """Spreadsheets quote TSV as they do CSV. Programs often write it raw, with quotes that are part of the text."""
        if self.delimiter not in ("\t", NO_DELIMITER):
            return True
        try:
            deque(self.rows(is_quoted=True), maxlen=0)
        except QuotingError:
            cells = (cell for row in self.rows(is_quoted=False) for cell in row.cells if cell.startswith('"'))
            closed = Counter(bool(QUOTED_CELL.fullmatch(cell)) for cell in cells)
            if closed[True] >= (1 if self.file.suffix == ".csv" else closed[False]):
                raise
            return False
        return True

    def body(self) -> Iterator[Row]:
        return (row for row in itertools.islice(self.rows(self.is_quoted), 1, None) if self.header.is_data(row.cells))


def first_header(file: DataFile, columns: Columns) -> list[str]:
    """The cells of the first line, if they name the columns."""
    line = text.opening(file).partition("\n")[0]
    return next((cells for delimiter in DELIMITERS if columns.shape_in(cells := line.split(delimiter))), [])


def records(file: DataFile, columns: Columns) -> Iterator[Record]:
    table = Table(file, columns)
    header, width = table.header, len(table.header.names)
    ambiguities = Ambiguities(header, table.delimiter, columns.label, table.body)
    for row in table.body():
        if "".join(row.cells[width:]).strip():
            fault = f"{len(row.cells)} cells under {width} columns; quote a text that holds {table.delimiter!r}"
            raise BadInputError(f"{row.place}: {fault}")
        for column in header.shape:
            if header.positions[column] >= len(row.cells):
                raise BadInputError(
                    f"{row.place}: this row has no '{column}'; add it, or quote a text of several lines"
                )
        ambiguities.check(row)
        yield Record(row.place, header.wanted(row.cells))
    ambiguities.doubts.report()
