"""What the readers of tables share: the columns' names, the header, and a cell's text."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from heddle.data.messages import BadInputError, UnusableFileError

TITLE_ROWS = 50  # A header stands within this many rows of the top.


class Record(NamedTuple):
    place: str  # The start of a message about the row, such as "data.csv:7".
    cells: dict[str, Any]  # The wanted columns' values, of whatever type the format gives them.

    def text(self, column: str) -> str:
        return cell_text(self.place, column, self.cells[column])


def column_name(cell: str) -> str:
    return cell.strip("\ufeff \t\xa0\"'").casefold()


@dataclass(frozen=True)
class Columns:
    """The columns that a run wants of a table."""

    shapes: Sequence[Sequence[str]]  # A table needs all the columns of one shape, and the first that it has wins.
    optional: Sequence[str] = ()
    advice: str = "Name the column so, or set data.text_column"
    label: str | None = None  # The column whose values are classes.

    def __str__(self) -> str:
        """The main shapes. The manual has the others."""
        return ", or ".join(" and ".join(f"'{column}'" for column in shape) for shape in self.shapes[:3])

    def shape_in(self, cells: Iterable[str]) -> Sequence[str]:
        """The shape of a table with this header, or nothing if it has none of the shapes."""
        names = set(map(column_name, cells))
        return next((shape for shape in self.shapes if names.issuperset(shape)), ())

    def record_of(self, place: str, row: dict[str, Any]) -> Record:
        """Takes a row that has a shape. Where a table joins several kinds of rows, each has nulls for the others."""
        shape = self.shape_in(key for key in row if row[key] is not None) or self.shape_in(row)
        cells = {column_name(key): value for key, value in row.items()}
        if sum(column_name(key) in shape for key in row) > len(shape):
            raise BadInputError(f"{place}: two of the keys {str(list(row))[:80]} name the same column; remove one")
        return Record(place, {column: cells[column] for column in (*shape, *self.optional) if column in cells})


def no_header(place: str, start: str, columns: Columns) -> BadInputError:
    fault = f"no header names {columns}; the table starts with {start[:80]!r}"
    return UnusableFileError(f"{place}: {fault}. {columns.advice}")


class Header:
    def __init__(self, place: str, cells: Sequence[str], columns: Columns, above: Sequence[str] = ()) -> None:
        """`cells` name one of the shapes, and `above` is the row before them."""
        self.names, self.shape = [column_name(cell) for cell in cells], columns.shape_in(cells)
        self.positions = {key: self.names.index(key) for key in (*self.shape, *columns.optional) if key in self.names}
        for column in self.positions:
            if self.names.count(column) != 1:
                raise BadInputError(f"{place}: the header must name the column '{column}' once")
        if sum(bool(cell.strip()) for cell in above) >= min(3, sum(map(bool, self.names))) > 1:
            advice = "move the header to the top, or put a blank line below the titles"
            raise BadInputError(f"{place}: this row names the columns, but those above it look like data; {advice}")

    def is_data(self, place: str, cells: Sequence[str]) -> bool:
        """A blank row is not, nor is the header, which files that were joined have again."""
        names = [column_name(cell) for cell in cells]
        if len(self.shape) > 1 and names != self.names and {*names}.issuperset(self.shape):
            raise BadInputError(f"{place}: this row is a header with other columns; give its table a file of its own")
        return names != self.names and bool("".join(cells).strip())

    def wanted(self, cells: Sequence[str]) -> dict[str, str]:
        return {column: cells[at] if at < len(cells) else "" for column, at in self.positions.items()}


def encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer takes. The length stays the same."""
    return text.encode(errors="replace").decode()


def cell_text(place: str, column: str, value: object) -> str:
    """Spells a typed value as a CSV file would."""
    if isinstance(value, float):  # Data frames write whole numbers as floats, and gaps as NaN.
        value = int(value) if value.is_integer() else None if value != value else value
    if isinstance(value, list | dict):
        raise BadInputError(f"{place}: '{column}' must be one value, but is {json.dumps(value, default=str)[:40]}")
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError as error:
            raise BadInputError(f"{place}: '{column}' holds bytes that are not UTF-8") from error
    return "" if value is None else encodable(str(value))
