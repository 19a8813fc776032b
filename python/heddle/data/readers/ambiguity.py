"""Refuses the rows of a CSV file that a stray quote or an unquoted delimiter has changed.

Such a row is valid CSV, so only the rest of the table can tell it from one that a CSV writer wrote. A writer gives
every row the same number of cells, and a table's labels recur.
"""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from heddle.data.messages import BadInputError, Warnings
from heddle.data.readers.tables import Header

QUOTED = re.compile(r'"[^"]*"')


class Row(NamedTuple):
    place: str
    cells: list[str]
    source: list[str]  # The row's lines, as the file has them.


class Ambiguities:
    def __init__(self, header: Header, delimiter: str, label: str | None, rows: Callable[[], Iterator[Row]]) -> None:
        self.header, self.delimiter, self.rows = header, delimiter, rows
        self.label_at = header.positions[label] if label else None
        self.text_at = max(header.positions[column] for column in header.shape if column != label)
        self.doubts = Warnings()

    def label_of(self, cells: list[str], shift: int = 0) -> str:
        return "" if self.label_at is None else "".join(cells[self.label_at + shift :][:1]).strip()

    def spaces_in(self, row: Row) -> list[bool]:
        """For each delimiter between cells, whether a space follows it, as one follows a comma in prose."""
        cells = QUOTED.sub('"', "".join(row.source)).split(self.delimiter)[1:]
        return [cell.startswith(" ") and not cell.isspace() and not self.header.is_spaced for cell in cells]

    def goes_on(self, row: Row) -> bool:
        """Whether a space opens the cell after the text."""
        return len(row.cells) > self.text_at + 1 and any(self.spaces_in(row)[self.text_at : self.text_at + 1])

    def lines_of(self, row: Row) -> list[list[str]]:
        """The cells of each line, if the row has several lines that would do as rows."""
        lines = [line.rstrip("\n").split(self.delimiter) for line in row.source if line.strip()]
        has_enough = len(lines) > 1 and min(map(len, lines)) >= max(len(row.cells) - 1, 2)
        return lines if has_enough and '""' not in "".join(row.source) else []

    @functools.cached_property
    def habits(self) -> Counter[str]:
        """Counts all rows, and those that show how the file was written."""
        counts: Counter[str] = Counter()
        for row in self.rows():
            counts.update(
                all=1,
                uneven=len(row.cells) != len(self.header.names),
                quoted=f'{self.delimiter}"' in self.delimiter + row.source[0] and not self.lines_of(row),
                spaced=all(self.spaces_in(row)),
                filled=any(row.cells[self.text_at + 1 :][:1]) and not self.goes_on(row),
            )
        return counts

    @functools.cached_property
    def labels(self) -> Counter[str]:
        rows = () if self.label_at is None else self.rows()
        return Counter(self.label_of(row.cells) for row in rows if self.label_of(row.cells) and not self.goes_on(row))

    @functools.cached_property
    def has_second_labels(self) -> bool:
        """Whether the column after the labels has such values too, as one of predictions does."""
        pairs = ((self.label_of(row.cells), self.label_of(row.cells, 1)) for row in self.rows())
        return any(self.labels[label] > 1 and following in self.labels for label, following in pairs)

    def holds_rows(self, row: Row) -> bool:
        """Whether the lines of a quoted cell are rows themselves, as when two stray quotes pair up."""
        if not (lines := self.lines_of(row)):
            return False
        is_labelled = 2 * sum(self.label_of(cells) in self.labels for cells in lines) > len(lines)
        first = int(row.cells[0]) if re.fullmatch(r"\d{1,18}", row.cells[0]) else 0
        is_numbered = all(cells[0] == str(number) for number, cells in enumerate(lines, first))
        is_prose = not self.header.is_spaced and any(cell[:1] == " " for cells in lines for cell in cells[1:])
        is_even = all(len(cells) == len(row.cells) for cells in lines) and (len(lines) > 2 or self.delimiter == "\t")
        return is_labelled or is_numbered or (is_even and not is_prose and not self.habits["quoted"])

    def may_be_cut(self, row: Row) -> bool:
        """Whether the text seems to go on in the next cell, in a file whose typist puts no spaces there."""
        if not self.goes_on(row):
            return False
        is_one_word = len(row.cells[self.text_at + 1].split()) == 1  # This breaks a tie.
        return not all(self.spaces_in(row)) or 2 * self.habits["spaced"] + is_one_word <= self.habits["all"]

    def is_cut(self, row: Row) -> bool:
        """Whether a delimiter in a text has pushed the rest of the row into the next columns."""
        label, following = self.label_of(row.cells), self.label_of(row.cells, 1)
        if not self.may_be_cut(row):
            is_stray = bool(following) and self.labels[label] == 1
            return is_stray and self.labels[following] > 1 and not self.has_second_labels
        if self.label_at == self.text_at + 1:
            return label not in self.labels
        return self.habits["uneven"] > 0 or self.habits["filled"] == 0

    def check(self, row: Row) -> None:
        if self.holds_rows(row):
            raise BadInputError(
                f"{row.place}: a quote joins {len(row.source)} lines into one row, though each is a row itself; if the "
                "quote is part of the text, double it and quote the cell; if the lines are one text, use JSON Lines"
            )
        if self.is_cut(row):
            raise BadInputError(
                f"{row.place}: a {self.delimiter!r} seems to have cut a text in two; "
                "quote the text, or correct the cell that follows it"
            )
        if self.may_be_cut(row) and self.label_at != self.text_at + 1:
            self.doubts.add(f"{row.place}: warning: if the text goes on after the {self.delimiter!r}, quote it")
