"""Reads CSV and TSV, and refuses the rows that a stray quote or an unquoted delimiter has changed.

Such a row is valid CSV, so only the rest of the table can tell it from one that a CSV writer wrote. A writer gives
every row the same number of cells, and a table's labels recur.
"""

import csv
import functools
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from heddle.data.files import DataFile
from heddle.data.messages import BadInputError, Warnings
from heddle.data.readers import text
from heddle.data.readers.tables import TITLE_ROWS, Columns, Header, Record, no_header

DELIMITERS = "\t,;|"
NO_DELIMITER = text.INVALID  # In a table of one column, no character needs quotes.
QUOTED = re.compile(r'("[^"]*")+')

csv.field_size_limit(2**31 - 1)


class QuotingError(BadInputError):
    """A row breaks the rules for quotes."""


class Row(NamedTuple):
    place: str
    cells: list[str]
    source: str  # The row's lines, as the file has them.


class Table:
    """A file whose header has been found."""

    def __init__(self, file: DataFile, columns: Columns) -> None:
        top = list(itertools.islice(text.lines(file), TITLE_ROWS))
        for titles, delimiter in itertools.product(range(len(top)), DELIMITERS):
            if columns.shape_in(names := next(csv.reader(top[titles:], delimiter=delimiter))):
                break
        else:
            raise no_header(f"{file}:1", "".join(top).strip().partition("\n")[0], columns)
        above = [line.rstrip("\n").split(delimiter) for line in top[:titles]]
        self.file, self.titles, self.header = file, titles, Header(f"{file}:{titles + 1}", names, columns, above)
        self.delimiter = delimiter if len(names) > 1 else NO_DELIMITER
        self.keeps_spaces = columns.keeps_spaces and not self.header.is_spaced
        self.label_at = self.header.positions[columns.label] if columns.label else None
        self.after_text = 1 + max(self.header.positions[name] for name in self.header.shape if name != columns.label)
        self.is_quoted = self.delimiter not in ("\t", NO_DELIMITER) or self.follows_quoting()

    def rows(self, is_quoted: bool) -> Iterator[Row]:
        """The header's row, and all below it."""
        lines, sources = itertools.tee(itertools.islice(text.lines(self.file), self.titles, None))
        reader = csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
            skipinitialspace=not self.keeps_spaces,
            strict=True,
        )
        done = 0
        try:
            for cells in reader:
                source = "".join(itertools.islice(sources, reader.line_num - done))
                yield Row(f"{self.file}:{self.titles + done + 1}", cells, source)
                done = reader.line_num
        except csv.Error as error:
            fault = f"a quote in this row is not closed, or not doubled ({error})"
            raise QuotingError(f"{self.file}:{self.titles + done + 1}: {fault}") from error

    def body(self) -> Iterator[Row]:
        return (row for row in itertools.islice(self.rows(self.is_quoted), 1, None) if self.header.is_data(row.cells))

    def follows_quoting(self) -> bool:
        """Spreadsheets quote TSV as they do CSV. Programs often write it raw, with quotes that are part of the text."""
        try:
            deque(self.rows(is_quoted=True), maxlen=0)
        except QuotingError:
            cells = (cell for row in self.rows(is_quoted=False) for cell in row.cells if cell.startswith('"'))
            closed = Counter(bool(QUOTED.fullmatch(cell)) for cell in cells)
            if closed[True] >= (1 if self.file.suffix == ".csv" else closed[False]):
                raise
            return False
        return True

    def label_of(self, cells: list[str], shift: int = 0) -> str:
        return "" if self.label_at is None else "".join(cells[self.label_at + shift :][:1]).strip()

    def spaces_in(self, source: str) -> list[bool]:
        """For each delimiter, whether a space follows it as one follows a comma in prose."""
        cells = source.split(self.delimiter)[1:]
        return [cell.startswith(" ") and not cell.isspace() and not self.header.is_spaced for cell in cells]

    def goes_on(self, row: Row) -> bool:
        """Whether an unquoted space opens the cell after the text."""
        return any(self.spaces_in(QUOTED.sub('"', row.source))[self.after_text - 1 : self.after_text])

    def lines_of(self, row: Row) -> list[list[str]]:
        """The cells of each line, if the row has several lines that would do as rows."""
        lines = [line.split(self.delimiter) for line in row.source.split("\n") if line.strip()]
        are_rows = len(lines) > 1 and min(map(len, lines)) >= max(len(row.cells) - 1, 2) and '""' not in row.source
        return lines if are_rows else []

    @functools.cached_property
    def labels(self) -> Counter[str]:
        return Counter(label for row in self.body() if (label := self.label_of(row.cells)) and not self.goes_on(row))

    @functools.cached_property
    def habits(self) -> Counter[str]:
        """Counts the rows that show how the file was written."""
        counts: Counter[str] = Counter()
        for row in self.body():
            counts["uneven"] += len(row.cells) != len(self.header.names)
            counts["quoted"] += f'{self.delimiter}"' in self.delimiter + row.source and not self.lines_of(row)
            counts["spaced" if all(self.spaces_in(QUOTED.sub('"', row.source))) else "unspaced"] += 1
            counts["filled"] += any(row.cells[self.after_text :][:1]) and not self.goes_on(row)
            is_common = self.labels[self.label_of(row.cells)] > 1
            counts["relabelled"] += is_common and self.label_of(row.cells, 1) in self.labels
        return counts

    def holds_rows(self, row: Row) -> bool:
        """Whether the lines of a quoted cell are rows themselves, as when two stray quotes pair up."""
        if not (lines := self.lines_of(row)):
            return False
        is_labelled = 2 * sum(self.label_of(cells) in self.labels for cells in lines) > len(lines)
        is_even = {*map(len, lines)} == {len(row.cells)} and not any(self.spaces_in(row.source))
        is_numbered = len({cells[0] for cells in lines if cells[0].isdecimal()}) == len(lines) > 2
        is_long = len(lines) > 2 or self.delimiter == "\t"
        return is_labelled or (is_even and (is_numbered or (is_long and not self.habits["quoted"])))

    def seems_prose(self, row: Row) -> bool:
        """Whether the text goes on after a delimiter and a space, in a file whose typist puts no spaces there."""
        return self.goes_on(row) and self.habits["spaced"] <= self.habits["unspaced"]

    def is_cut(self, row: Row) -> bool:
        """Whether a delimiter in a text has pushed the rest of the row into the next columns."""
        label, following = self.label_of(row.cells), self.label_of(row.cells, 1)
        if not self.seems_prose(row):
            is_stray = bool(following) and self.labels[label] == 1
            return is_stray and self.labels[following] > 1 and not self.habits["relabelled"]
        if self.label_at == self.after_text:
            return label not in self.labels and (bool(following) or " " in label)
        return self.habits["uneven"] > 0 or self.habits["filled"] == 0


def first_header(file: DataFile, columns: Columns) -> list[str]:
    """The cells of the first line, if they name the columns."""
    line = text.opening(file).partition("\n")[0]
    return next((cells for delimiter in DELIMITERS if columns.shape_in(cells := line.split(delimiter))), [])


def records(file: DataFile, columns: Columns) -> Iterator[Record]:
    table = Table(file, columns)
    header, width, delimiter = table.header, len(table.header.names), table.delimiter
    doubts = Warnings()
    for row in table.body():
        if "".join(row.cells[width:]).strip():
            fault = f"{len(row.cells)} cells under {width} columns; quote a text that holds {delimiter!r}"
        elif lacking := [name for name in header.shape if header.positions[name] >= len(row.cells)]:
            fault = f"this row has no '{lacking[0]}'; add it, or quote a text of several lines"
        elif table.holds_rows(row):
            fault = "a quote joins lines that are rows themselves; double it and quote its cell, or use JSON Lines"
        elif table.is_cut(row):
            fault = f"a {delimiter!r} seems to have cut a text in two; quote the text, or correct the cell after it"
        else:
            if table.label_at != table.after_text and table.seems_prose(row):
                doubts.add(f"{row.place}: warning: if the text goes on after the {delimiter!r}, quote it")
            yield Record(row.place, header.wanted(row.cells))
            continue
        raise BadInputError(f"{row.place}: {fault}")
    doubts.report()
