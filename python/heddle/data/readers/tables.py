"""What the readers of tables share: the columns' names, the header, and a cell's text."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from heddle.data.messages import BadInputError, UnusableFileError

TITLE_ROWS = 50  # A header stands within this many rows of the top.


class Record(NamedTuple):
    place: str  # It starts a message about this row, as "data.csv:7" does.
    cells: dict[str, Any]  # These are the wanted columns' values, of whatever type the format gives them.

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
    keeps_spaces: bool = False  # Whether those that open a cell count, as code's indentation does.
    label: str | None = None  # The column whose values are classes.

    def __str__(self) -> str:
        """The main shapes. The manual has the others."""
        return ", or ".join(" and ".join(f"'{column}'" for column in shape) for shape in self.shapes[:3])

    def shape_in(self, cells: Iterable[str]) -> Sequence[str]:
        """The shape of a table with this header. It is empty if the table has none of them."""
        names = set(map(column_name, cells))
        return next((shape for shape in self.shapes if names.issuperset(shape)), ())


def no_header(place: str, start: str, columns: Columns) -> BadInputError:
    fault = f"no header names {columns}; the table starts with {start[:80]!r}"
    return UnusableFileError(f"{place}: {fault}. {columns.advice}")


class Header:
    def __init__(self, place: str, cells: Sequence[str], columns: Columns, above: Sequence[list[str]] = ()) -> None:
        """`cells` name one of the shapes. `above` are the rows before them, which must be titles."""
        self.names = [column_name(cell) for cell in cells]
        self.is_spaced = any(cells[1:]) and all(cell.startswith(" ") for cell in cells[1:] if cell)
        self.shape = columns.shape_in(cells)
        wanted = [*self.shape, *(column for column in columns.optional if column in self.names)]
        for column in wanted:
            if self.names.count(column) != 1:
                raise BadInputError(f"{place}: the header must name the column '{column}' once")
        self.positions = {column: self.names.index(column) for column in wanted}
        # A lone column's name may be a value in a table that lacks the column, and sorting may move a header down.
        full = min(3, sum(map(bool, self.names)))  # A title seldom has so many cells.
        if len(above) >= (1 if len(self.shape) == 1 else 3) and all(sum(map(bool, row)) >= full > 1 for row in above):
            raise BadInputError(
                f"{place}: this row names the columns, but those above it look like data; "
                "move the header to the top, or put a blank line below the titles"
            )

    def is_data(self, place: str, cells: Sequence[str]) -> bool:
        """A blank row is not, nor is the header, which files that were joined have again."""
        names = [column_name(cell) for cell in cells]
        if len(self.shape) > 1 and names != self.names and {*names}.issuperset(self.shape):
            raise BadInputError(f"{place}: this row is a header with other columns; give its table a file of its own")
        return names != self.names and bool("".join(cells).strip())

    def wanted(self, cells: Sequence[str]) -> dict[str, str]:
        return {column: cells[at] if at < len(cells) else "" for column, at in self.positions.items()}


def encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer takes. The text keeps its length."""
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
