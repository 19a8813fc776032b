"""Reads CSV and TSV, and refuses the rows that an unquoted delimiter has cut, or that stray quotes have joined."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from heddle.data.files import DataFile
from heddle.data.messages import BadInputError
from heddle.data.readers import text
from heddle.data.readers.tables import TITLE_ROWS, Columns, Header, Record, no_header

DELIMITERS = "\t,;|"
NO_DELIMITER = text.INVALID  # In a table of one column, no character needs quotes.
QUOTED_CELL = re.compile(rf'(?<![^{DELIMITERS}]) *("[^"]*")+')
NOT_PROSE = r"(?! |\d{3} )"  # What may follow a delimiter, unlike the commas of "late, broken" and "1,000 dollars".

csv.field_size_limit(2**31 - 1)


class Row(NamedTuple):
    place: str
    cells: list[str]
    source: str  # The row's lines, as the file has them.


class Table:
    """A file whose header has been found. A cached property reads the file once, when a row first needs it."""

    def __init__(self, file: DataFile, columns: Columns) -> None:
        top = list(itertools.islice(text.lines(file), TITLE_ROWS))
        for titles, delimiter in itertools.product(range(len(top)), DELIMITERS):
            if columns.shape_in(names := next(csv.reader(top[titles:], delimiter=delimiter))):
                break
        else:
            raise no_header(f"{file}:1", "".join(top).strip().partition("\n")[0], columns)
        self.file, self.titles, self.delimiter = file, titles, delimiter if len(names) > 1 else NO_DELIMITER
        self.is_spaced = any(names[1:]) and all(name.startswith(" ") for name in names[1:] if name)
        self.split = re.compile(re.escape(self.delimiter) + ("" if self.is_spaced else NOT_PROSE)).split
        self.header = Header(f"{file}:{titles + 1}", names, columns, self.split(top[titles - 1]) if titles else [])
        self.label_at = self.header.positions[columns.label] if columns.label else None
        self.text_at = max(self.header.positions[name] for name in self.header.shape if name != columns.label)
        self.is_quoted = self.delimiter not in ("\t", NO_DELIMITER) or self.follows_quoting()

    def rows(self, is_quoted: bool) -> Iterator[Row]:
        """The header's row, and all below it. A language model needs the spaces that open a cell, as in code."""
        lines, sources = (itertools.islice(text.lines(self.file, end), self.titles, None) for end in (None, ""))
        quote, strips, done = '"' if is_quoted else None, self.is_spaced or self.label_at is not None, 0
        reader = csv.reader(lines, delimiter=self.delimiter, quotechar=quote, skipinitialspace=strips, strict=True)
        try:
            for cells in reader:
                source = "".join(itertools.islice(sources, reader.line_num - done))
                yield Row(f"{self.file}:{self.titles + done + 1}", cells, source)
                done = reader.line_num
        except csv.Error as error:
            fault = f"a quote in this row is not closed, or not doubled ({error}); double it and quote its cell"
            raise BadInputError(f"{self.file}:{self.titles + done + 1}: {fault}") from error

    def body(self) -> Iterator[Row]:
        return (row for row in itertools.islice(self.rows(self.is_quoted), 1, None) if self.header.is_data(*row[:2]))

    def follows_quoting(self) -> bool:
        """Spreadsheets quote TSV as they do CSV. Programs often write it raw, with quotes that are part of the text."""
        try:
            return all(self.rows(is_quoted=True))  # Only an error makes it anything but true.
        except BadInputError:
            cells = (cell for row in self.rows(is_quoted=False) for cell in row.cells if cell.startswith('"'))
            closed = Counter(bool(QUOTED_CELL.fullmatch(cell)) for cell in cells)
            if closed[True] >= (1 if self.file.suffix == ".csv" else closed[False]):
                raise
            return False

    def label_of(self, cells: list[str], shift: int = 0) -> str:
        return "" if self.label_at is None else "".join(cells[self.label_at + shift :][:1]).strip()

    @cached_property
    def labels(self) -> Counter[str]:
        return Counter(label for row in self.body() if (label := self.label_of(row.cells)))

    @cached_property
    def is_written(self) -> bool:
        """Whether the table has quotes, and is as a CSV writer leaves it: each row is whole, and no quote is bare."""
        return any('"' in row.source for row in self.body()) and all(
            len(row.cells) == len(self.header.names) and ('"' not in "".join(row.cells) or '""' in row.source)
            for row in self.body()
        )

    @cached_property
    def has_escapes(self) -> bool:
        """Whether the header is quoted, or a cell holds a doubled quote, or lines that are not rows."""
        escaped = (re.search('["\n]', "".join(row.cells)) and not self.rows_in(row) for row in self.body())
        return '"' in next(self.rows(self.is_quoted)).source or any(escaped)

    @cached_property
    def has_prose_spaces(self) -> bool:
        """Whether a space after a delimiter stands out, as it does not in a table that is typed with such spaces."""
        unspaced = (re.search(f"{re.escape(self.delimiter)}[^ ]", row.source) for row in self.body())
        return self.delimiter != "\t" and not self.is_spaced and any(unspaced)

    @cached_property
    def has_second_labels(self) -> bool:
        """Whether the column after the labels holds labels too, as a model's predictions do."""
        with_two = Counter(self.has_odd_label(row) for row in self.body() if self.label_of(row.cells, 1) in self.labels)
        return with_two[False] > 0 or with_two.total() == self.labels.total()

    def rows_in(self, row: Row) -> list[str]:
        """The lines of a row, if most of them would be rows themselves. Excel ends only whole rows with CRLF."""
        lines = [*filter(str.strip, row.source.split("\r\n" if row.source.endswith("\r\n") else "\n"))]
        rows = (self.split(line.rstrip(self.delimiter)) for line in lines if self.delimiter in line)
        fit = [self.text_at < len(cells) <= len(self.header.names) and sum(map(bool, cells)) > 1 for cells in rows]
        return lines if 1 < len(fit) == len(lines) < 2 * sum(fit) and '""' not in row.source else []

    def is_joined(self, row: Row) -> bool:
        labelled = [self.label_of(line.split(self.delimiter)) in self.labels for line in self.rows_in(row)]
        return bool(labelled) and (sum(labelled) > 2 or not (self.is_written and self.has_escapes))

    def goes_on(self, row: Row) -> bool:
        """Whether the text is unquoted, and a delimiter and a space follow it."""
        cell, following, *_ = *QUOTED_CELL.sub('"', row.source).split(self.delimiter)[self.text_at :], "", ""
        return cell != '"' and following.startswith(" ") and not following.isspace() and self.has_prose_spaces

    def has_odd_label(self, row: Row) -> bool:
        return self.labels[self.label_of(row.cells)] == 1 or self.goes_on(row)

    def is_cut(self, row: Row) -> bool:
        label, following = self.label_of(row.cells), self.label_of(row.cells, 1)
        if following != label and following in self.labels and self.has_odd_label(row) and not self.has_second_labels:
            return True
        is_label_next = self.label_at == self.text_at + 1
        return self.goes_on(row) and (self.labels[label] == 1 if is_label_next else not self.is_written)


def first_header(file: DataFile, columns: Columns) -> list[str]:
    """The cells of the first line, if they name the columns."""
    line = text.opening(file).partition("\n")[0]
    return next((cells for delimiter in DELIMITERS if columns.shape_in(cells := line.split(delimiter))), [])


def records(file: DataFile, columns: Columns) -> Iterator[Record]:
    table = Table(file, columns)
    header, width, delimiter = table.header, len(table.header.names), table.delimiter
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
            yield Record(row.place, header.wanted(row.cells))
            continue
        raise BadInputError(f"{row.place}: {fault}")
