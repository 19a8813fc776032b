"""Reads JSON objects, one to a row: JSON Lines, or an array of any size."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from heddle.data.files import DataFile
from heddle.data.messages import BadInputError, UnusableFileError
from heddle.data.readers import text
from heddle.data.readers.tables import Columns, Record

BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
LONGEST_LITERAL = len("-Infinity")


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError(f"the key '{Counter(key for key, _ in pairs).most_common(1)[0][0]}' occurs twice")
    return members


class Cursor:
    """A place in a file of JSON. Python's decoder needs a whole value in memory, so this reads on until it has one."""

    def __init__(self, file: DataFile) -> None:
        self.chunks = text.chunks(file)
        self.decoder = json.JSONDecoder(object_pairs_hook=without_repeats)
        self.buffer, self.index, self.line = "", 0, 1

    def move_to(self, index: int) -> None:
        self.line += self.buffer.count("\n", self.index, index)
        self.index = index

    def read_more(self) -> bool:
        """Doubles what is ahead at least, so that a long row is not decoded anew for each of its chunks."""
        ahead = self.buffer[self.index :]
        more = "".join(next(self.chunks, "") for _ in range(1 + len(ahead) // text.CHUNK))
        self.buffer, self.index = ahead + more, 0
        return bool(more)

    def next_character(self) -> str:
        """Moves to the next character that is not between rows, and gives it. At the file's end it gives none."""
        while True:
            gap = BETWEEN_ROWS.match(self.buffer, self.index)
            self.move_to(gap.end() if gap else self.index)
            if self.index < len(self.buffer) or not self.read_more():
                return self.buffer[self.index : self.index + 1]

    def take_value(self) -> Any:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.buffer, self.index)
                self.move_to(end)
                return value
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos + LONGEST_LITERAL > len(self.buffer)
                line = self.line + self.buffer.count("\n", self.index, error.pos)
                if not (is_cut and self.read_more()):
                    raise ValueError(f"{error.msg.removesuffix(' at')} on line {line}") from error


def objects(file: DataFile) -> Iterator[tuple[str, dict[str, object]]]:
    """Each object, after its place."""
    cursor, is_in_array, count = Cursor(file), False, 0
    while character := cursor.next_character():
        if character == ("]" if is_in_array else "["):
            is_in_array = not is_in_array
            cursor.move_to(cursor.index + 1)
            continue
        count += 1
        place = f"{file}:{cursor.line}" + (f": row {count}" if is_in_array else "")  # An array may be a single line.
        try:
            value = cursor.take_value()
        except (ValueError, RecursionError) as error:
            raise BadInputError(f"{place}: not valid JSON ({error})") from error
        if not isinstance(value, dict):
            raise BadInputError(f"{place}: each row must be a JSON object, but this is {json.dumps(value)[:40]}")
        yield place, value
    if is_in_array:
        raise BadInputError(f"{file}:{cursor.line}: the array is not closed; the file may be cut short")


def records(file: DataFile, columns: Columns) -> Iterator[Record]:
    for number, (place, row) in enumerate(rows := objects(file)):
        if not columns.shape_in(row):
            fault = f"{place}: this row needs {columns}; its keys are {str(list(row))[:80]}. {columns.advice}"
            is_lone = number == 0 and list not in map(type, row.values()) and next(rows, None) is None
            raise (UnusableFileError if is_lone else BadInputError)(fault)  # A lone object describes a folder's data.
        yield columns.record_of(place, row)
