"""Reads CSV and TSV, and refuses the rows that a stray quote or an unquoted delimiter has changed.

Such a row is valid CSV, so only the rest of the table can tell it from one that a CSV writer wrote. A writer gives
every row the same number of cells, quotes whatever needs it, and often ends rows with CRLF but a cell's lines with LF.
"""

import csv
import functools
import itertools
import re
from collections import Counter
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
        lines, sources = (itertools.islice(text.lines(self.file, end), self.titles, None) for end in (None, ""))
        quote, strips = '"' if is_quoted else None, not self.keeps_spaces
        reader = csv.reader(lines, delimiter=self.delimiter, quotechar=quote, skipinitialspace=strips, strict=True)
        done = 0
        try:
            for cells in reader:
                source = "".join(itertools.islice(sources, reader.line_num - done))
                yield Row(f"{self.file}:{self.titles + done + 1}", cells, source)
                done = reader.line_num
        except csv.Error as error:
            fault = f"a quote in this row is not closed, or not doubled ({error}); double it and quote its cell"
            raise QuotingError(f"{self.file}:{self.titles + done + 1}: {fault}") from error

    def body(self) -> Iterator[Row]:
        return (row for row in itertools.islice(self.rows(self.is_quoted), 1, None) if self.header.is_data(*row[:2]))

    def follows_quoting(self) -> bool:
        """Spreadsheets quote TSV as they do CSV. Programs often write it raw, with quotes that are part of the text."""
        try:
            return all(self.rows(is_quoted=True))  # Only an error makes it anything but true.
        except QuotingError:
            cells = (cell for row in self.rows(is_quoted=False) for cell in row.cells if cell.startswith('"'))
            closed = Counter(bool(QUOTED.fullmatch(cell)) for cell in cells)
            if closed[True] >= (1 if self.file.suffix == ".csv" else closed[False]):
                raise
            return False

    def label_of(self, cells: list[str], shift: int = 0) -> str:
        return "" if self.label_at is None else "".join(cells[self.label_at + shift :][:1]).strip()

    def is_prose(self, cell: str) -> bool:
        """Whether a space opens a cell, as one follows a comma in prose."""
        return cell.startswith(" ") and not cell.isspace() and not self.header.is_spaced and self.delimiter != "\t"

    def spaces_in(self, row: Row) -> list[bool]:
        """For each cell but the first, whether it is unquoted and opens as prose does."""
        return [*map(self.is_prose, QUOTED.sub('"', row.source).split(self.delimiter)[1:])]

    def goes_on(self, row: Row) -> bool:
        """Whether the cell after the text opens as prose does."""
        return any(self.spaces_in(row)[self.after_text - 1 : self.after_text])

    def has_keys(self, lines: list[list[str]]) -> bool:
        """Whether most lines have one of the table's labels, or each has a row number."""
        numbers = {cells[0] for cells in lines if len(cells) == len(lines[0]) and not self.is_prose(cells[1])}
        labelled = sum(self.label_of(cells) in self.labels for cells in lines)
        return 2 * labelled > len(lines) or sum(map(str.isdecimal, numbers)) == len(lines)

    def rows_in(self, row: Row) -> list[list[str]]:
        """The cells of each line, if the row has several lines that end as it does and look like rows."""
        end = row.source.removeprefix(row.source.rstrip("\r\n")) or "\n"
        lines = [line.split(self.delimiter) for line in row.source.split(end) if line.strip()]
        if len(lines) < 2 or min(map(len, lines)) < max(len(row.cells) - 1, 2) or '""' in row.source:
            return []
        widths = {sum(bool(cell.strip()) and not self.is_prose(cell) for cell in cells) for cells in lines}
        is_even = widths == {sum(map(bool, row.cells))} and widths != {1}
        needs_keys = len(lines) == 2 and len(self.labels) > 1 and self.delimiter != "\t"  # Two may be even by chance.
        return lines if self.has_keys(lines) or (is_even and not needs_keys) else []

    @functools.cached_property
    def labels(self) -> Counter[str]:
        return Counter(label for row in self.body() if (label := self.label_of(row.cells)) and not self.goes_on(row))

    @functools.cached_property
    def habits(self) -> Counter[str]:
        """Counts the rows that show how the file was written."""
        counts: Counter[str] = Counter()
        for row in self.body():
            counts["uneven"] += len(row.cells) != len(self.header.names)
            counts["quoted"] += f'{self.delimiter}"' in self.delimiter + row.source
            counts["escaped"] += ('""' in row.source or "\n" in "".join(row.cells)) and not self.rows_in(row)
            counts["spaced" if all(self.spaces_in(row)) else "unspaced"] += 1
            counts["filled"] += any(row.cells[self.after_text :][:1]) and not self.goes_on(row)
            if self.label_of(row.cells, 1) in self.labels:
                counts["relabelled" if self.labels[self.label_of(row.cells)] > 1 else "shifted"] += 1
        return counts

    def is_joined(self, row: Row) -> bool:
        """Whether two stray quotes have paired up. In a file whose writer escapes, only many keys show that."""
        lines = self.rows_in(row)
        return bool(lines) and (not self.habits["escaped"] or (len(lines) > 2 and self.has_keys(lines)))

    def seems_prose(self, row: Row) -> bool:
        """Whether the text goes on after a delimiter and a space, in a file whose typist puts no spaces there."""
        return self.goes_on(row) and self.habits["spaced"] <= self.habits["unspaced"]

    def is_cut(self, row: Row) -> bool:
        """Whether a delimiter in a text has pushed the rest of the row into the next columns."""
        label, following = self.label_of(row.cells), self.label_of(row.cells, 1)
        if not self.seems_prose(row):
            is_stray = following not in ("", label) and self.labels[label] == 1 and not self.habits["relabelled"]
            return is_stray and self.labels[following] >= (1 if self.habits["shifted"] == 1 else 2)
        if self.label_at == self.after_text:
            return label not in self.labels and (bool(following) or " " in label)
        is_written = self.habits["escaped"] or (self.habits["quoted"] and self.habits["filled"])
        return self.habits["uneven"] > 0 or not is_written


def first_header(file: DataFile, columns: Columns) -> list[str]:
    """The cells of the first line, if they name the columns."""
    line = text.opening(file).partition("\n")[0]
    return next((cells for delimiter in DELIMITERS if columns.shape_in(cells := line.split(delimiter))), [])


def records(file: DataFile, columns: Columns) -> Iterator[Record]:
    table = Table(file, columns)
    header, width, delimiter, doubts = table.header, len(table.header.names), table.delimiter, Warnings()
    for row in table.body():
        if "".join(row.cells[width:]).strip():
            fault = f"{len(row.cells)} cells under {width} columns; quote a text that holds {delimiter!r}"
        elif lacking := [name for name in header.shape if header.positions[name] >= len(row.cells)]:
            fault = f"this row has no '{lacking[0]}'; add it, or quote a text of several lines"
        elif table.is_joined(row):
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
