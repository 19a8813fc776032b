"""What the readers of tables share: the columns' names, the header, and a cell's text."""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from heddle.data.messages import BadInputError, UnusableFileError

TITLE_ROWS = 50  # A header stands within this many rows of the top.

# Each reader takes the names of the columns that the run wants: the text's, and for a classifier the label's.
Columns = Sequence[str]


class Record(NamedTuple):
    place: str  # It starts a message about this row, as "data.csv:7" does.
    cells: list[str]  # There is one for each of the wanted columns.


def column_name(cell: str) -> str:
    return cell.strip("\ufeff \t\xa0\"'").casefold()


def holds_columns(cells: Iterable[str], columns: Columns) -> bool:
    return set(columns) <= set(map(column_name, cells))


def lacking_columns(fault: str, found: Iterable[str], columns: Columns) -> BadInputError:
    """The error for a table that has the names `found` where the run wants `columns`."""
    if len(columns) > 1:
        return UnusableFileError(f"{fault}. Name the columns so, or set data.text_column and data.label_column")
    names = set(map(column_name, found))
    if "messages" in names or {"prompt", "completion"} <= names:
        return BadInputError(
            f"{fault}. A language model cannot train on rows with 'messages', or with 'prompt' and 'completion'; "
            f"write each row out as one '{columns[0]}'"
        )
    return UnusableFileError(f"{fault}. Name the column so, or set data.text_column")


def no_header(place: str, start: str, found: Iterable[str], columns: Columns) -> BadInputError:
    wanted = " and ".join(f"'{column}'" for column in columns)
    return lacking_columns(f"{place}: no header names {wanted}; the table starts with {start[:80]!r}", found, columns)


class Header:
    def __init__(self, place: str, cells: Sequence[str], columns: Columns) -> None:
        self.names = [column_name(cell) for cell in cells]
        for column in columns:
            if self.names.count(column) != 1:
                raise BadInputError(f"{place}: the header must name the column '{column}' once")
        self.positions = [self.names.index(column) for column in columns]
        self.width = max((i + 1 for i, name in enumerate(self.names) if name), default=1)

    def is_data(self, cells: Sequence[str]) -> bool:
        """A blank row is not, nor is the header again, as in files that were joined."""
        is_header = len(cells) == len(self.names) and all(map(str.__eq__, map(column_name, cells), self.names))
        return not is_header and bool("".join(cells).strip())

    def wanted(self, cells: Sequence[str]) -> list[str]:
        return [cells[position] if position < len(cells) else "" for position in self.positions]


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
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return "" if value is None else str(value).encode(errors="replace").decode()
