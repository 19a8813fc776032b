"""Reads CSV and TSV, and points out rows that a missing or a stray quote may have changed."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from heddle.data.files import DataFile
from heddle.data.messages import BadInputError, Warnings, warn
from heddle.data.readers import text
from heddle.data.readers.tables import TITLE_ROWS, Columns, Header, Record, no_header

# A header of one column fits them all. It gets the tab, so that commas in its texts need no quotes.
DELIMITERS = "\t,;|"
QUOTED = re.compile(r'"[^"]*"')
QUOTED_CELL = re.compile(r'("[^"]*")+')

csv.field_size_limit(2**31 - 1)


class QuotingError(BadInputError):
    """A row breaks the rules for quotes."""


class Row(NamedTuple):
    line: int  # The row starts on this line.
    cells: list[str]
    source: list[str]  # These are its lines, as the file has them.


class Table:
    """A file whose header has been found."""

    def __init__(self, file: DataFile, columns: Columns) -> None:
        self.file = file
        top = [line.rstrip("\n") for line in itertools.islice(text.lines(file), TITLE_ROWS)]
        for (index, line), delimiter in itertools.product(enumerate(top), DELIMITERS):
            if columns.shape_in(line.split(delimiter)):
                self.titles, self.delimiter = top[:index], delimiter
                self.is_spaced = f"{delimiter} " in line
                self.keeps_spaces = columns.keeps_spaces and not self.is_spaced
                return
        start = next((line.strip() for line in top if line.strip()), "")
        raise no_header(f"{file}:1", start, columns)

    def rows(self, is_quoted: bool) -> Iterator[Row]:
        """The header's row, and all below it."""
        source: list[str] = []

        def lines() -> Iterator[str]:
            for line in itertools.islice(text.lines(self.file), len(self.titles), None):
                source.append(line)
                yield line

        line = len(self.titles) + 1
        try:
            for cells in csv.reader(
                lines(),
                delimiter=self.delimiter,
                quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
                skipinitialspace=not self.keeps_spaces,
                strict=True,
            ):
                yield Row(line, cells, source)
                line, source = line + len(source), []
        except csv.Error as error:
            fault = f"a quote in this row is not closed, or not doubled ({error})"
            raise QuotingError(f"{self.file}:{line}: {fault}") from error

    def body(self, is_quoted: bool, columns: Columns) -> tuple[Header, Iterator[Row]]:
        rows = self.rows(is_quoted)
        first = next(rows)
        header = Header(f"{self.file}:{first.line}", first.cells, columns)
        return header, (row for row in rows if header.is_data(row.cells))


def starts_with_header(file: DataFile, columns: Columns) -> bool:
    line = text.opening(file).partition("\n")[0]
    return any(columns.shape_in(line.split(delimiter)) for delimiter in DELIMITERS)


def has_excess(header: Header, row: Row) -> bool:
    return bool("".join(row.cells[header.width :]).strip())


def is_whole(header: Header, row: Row) -> bool:
    """A classifier's row needs its text and its label. A text alone proves little, so it needs all the other cells."""
    wanted = [cell for column, cell in header.wanted(row.cells).items() if column in header.shape]
    has_enough = all(map(str.strip, wanted)) if len(wanted) > 1 else len(row.cells) >= header.width
    return has_enough and not has_excess(header, row)


def is_quoted_tsv(table: Table, columns: Columns) -> bool:
    """Spreadsheets quote TSV as they do CSV. Programs often write it raw, with quotes that are part of the text."""
    doubtful_line = None
    try:
        for row in table.rows(is_quoted=True):
            if doubtful_line is None and any("\t" in cell and "\n" in cell for cell in row.cells):
                doubtful_line = row.line
    except QuotingError as error:
        if any(QUOTED_CELL.fullmatch(cell) for row in table.rows(is_quoted=False) for cell in row.cells):
            if table.file.suffix == ".csv":
                raise
            warn(f"{error}; warning: so the quotes round other cells are read as part of their text")
        return False
    if doubtful_line is None:
        return True
    header, rows = table.body(False, columns)
    if not all(is_whole(header, row) for row in rows):
        return True
    warn(
        f"{table.file}:{doubtful_line}: warning: the quote here may open a cell of several lines, but each line is "
        "also a whole row, and is read as one; if it is a cell, save the table as CSV"
    )
    return False


def may_hold_rows(table: Table, header: Header, row: Row) -> bool:
    """Whether each line of a quoted row would also do as a row, as happens when two stray quotes pair up."""
    if len(row.source) == 1 or header.width == 1:
        return False
    # A comma in prose has a space after it, and one between cells has none, unless the header is typed that way.
    between_cells = re.escape(table.delimiter) + ("" if table.is_spaced else "(?! )")
    fewest = max(len(row.cells) - 1, 1)
    lines = [line for line in row.source if line.strip()]
    like_rows = sum(len(re.findall(between_cells, line)) >= fewest for line in lines)
    return 2 * like_rows > len(lines) and all(line.count(table.delimiter) >= fewest for line in lines)


def may_be_split(table: Table, header: Header, row: Row) -> bool:
    """Whether a space opens the cell after the text, as it does when an unquoted comma has cut the text in two."""
    source = "".join(row.source)
    if table.is_spaced or table.delimiter == "\t" or f"{table.delimiter} " not in source:
        return False
    if "completion" in header.shape[1:]:  # Its first space is all that parts it from its prompt.
        return False
    following = QUOTED.sub('"', source).split(table.delimiter)[header.positions[header.shape[0]] + 1 :]
    return bool(following) and following[0].startswith(" ") and not following[0].isspace()


def is_evenly_spaced(table: Table, row: Row) -> bool:
    return all(cell.startswith(" ") for cell in QUOTED.sub('"', "".join(row.source)).split(table.delimiter)[1:])


def warn_of_rows_above(table: Table, header: Header) -> None:
    """A lone column's name may also be a value, in a table that lacks the column. Its row then passes for a header."""
    if any(sum(map(bool, title.split(table.delimiter))) == header.width > 1 for title in table.titles):
        warn(
            f"{table.file}:{len(table.titles) + 1}: warning: this line counts as the header, so rows above it are lost"
        )


def records(file: DataFile, columns: Columns) -> Iterator[Record]:
    table = Table(file, columns)
    delimiter = table.delimiter
    header, rows = table.body(delimiter != "\t" or is_quoted_tsv(table, columns), columns)
    if len(header.shape) == 1:
        warn_of_rows_above(table, header)
    merged, split, count, spaced = Warnings(), Warnings(), 0, 0
    for row in rows:
        place = f"{file}:{row.line}"
        count += 1
        if has_excess(header, row):
            raise BadInputError(
                f"{place}: {len(row.cells)} cells under {header.width} columns; quote a text that holds {delimiter!r}"
            )
        if may_hold_rows(table, header, row):
            merged.add(
                f"{place}: warning: a quote joins lines {row.line} to {row.line + len(row.source) - 1} into one row, "
                "though each looks like a row; if it is part of the text, double it and quote the cell"
            )
        elif may_be_split(table, header, row):
            split.add(f"{place}: warning: a {delimiter!r} may have cut this row's text in two; if so, quote the text")
            spaced += is_evenly_spaced(table, row)
        yield Record(place, header.wanted(row.cells))
    merged.report()
    if spaced < split.count or 2 * spaced <= count:  # Otherwise the space is the habit of whoever typed the file.
        split.report()
