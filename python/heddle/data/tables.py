"""Reads labelled texts from CSV, TSV or JSON Lines."""

import csv
import io
import json
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from heddle.data.messages import BadInputError, warn
from heddle.data.text import read_text

Row = tuple[int, list[str]]  # its first line and its cells
Record = tuple[int, object, object]  # a line, a text and a label

TITLE_LINES = 50  # that may stand above a table's header


class LineError(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(f"{line}: {message}")


class Example(NamedTuple):
    text: str
    label: str


def column_name(cell: str) -> str:
    return cell.strip("\ufeff \t\xa0\"'").casefold()


def split_rows(lines: list[str], first_line: int, delimiter: str, quoted: bool) -> Iterator[Row]:
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise LineError(line, f"a quote in this row is not closed, or not doubled ({error})") from error


def table_rows(lines: list[str], first_line: int, delimiter: str) -> list[Row]:
    """Spreadsheets quote TSV as they do CSV. Programs often write it raw, with quotes that are part of the text."""
    try:
        rows = list(split_rows(lines, first_line, delimiter, quoted=True))
        if delimiter != "\t" or not any("\t" in cell and "\n" in cell for _, cells in rows for cell in cells):
            return rows
    except LineError:
        if delimiter != "\t":
            raise
    return list(split_rows(lines, first_line, delimiter, quoted=False))


def find_header(lines: list[str], columns: list[str]) -> tuple[int, str]:
    """The index of the line that names the columns, and the delimiter that parts them."""
    for index, line in enumerate(lines[:TITLE_LINES]):
        for delimiter in ",\t;|":
            if set(columns) <= {column_name(cell) for cell in line.rstrip("\n").split(delimiter)}:
                return index, delimiter
    raise LineError(
        1,
        f"no header names the columns '{columns[0]}' and '{columns[1]}'; the file starts with "
        f"{lines[0].strip()[:80]!r}. Add a header, or set data.text_column and data.label_column",
    )


def table_records(lines: list[str], columns: list[str]) -> Iterator[Record]:
    start, delimiter = find_header(lines, columns)
    (_, cells), *rows = table_rows(lines[start:], start + 1, delimiter)
    header = [column_name(cell) for cell in cells]
    for column in columns:
        if header.count(column) != 1:
            raise LineError(start + 1, f"the header must name the column '{column}' once")
    width = max(i for i, name in enumerate(header) if name) + 1
    for line, cells in rows:
        if not "".join(cells).strip() or [column_name(cell) for cell in cells] == header:
            continue
        if "".join(cells[width:]).strip():
            raise LineError(line, f"{len(cells)} cells under {width} columns; quote a text that holds {delimiter!r}")
        cells.extend([""] * width)
        yield line, cells[header.index(columns[0])], cells[header.index(columns[1])]


def json_records(lines: list[str], columns: list[str]) -> Iterator[Record]:
    for line, content in enumerate(lines, 1):
        if not content.strip():
            continue
        try:
            record = json.loads(content.lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise LineError(line, f"not valid JSON; each line must hold one object ({error})") from error
        if not isinstance(record, dict):
            raise LineError(line, "each line must hold one JSON object")
        fields = {column_name(key): value for key, value in record.items()}
        yield line, fields.get(columns[0]), fields.get(columns[1])


def cell_text(line: int, column: str, value: object) -> str:
    if isinstance(value, float):  # as data frames write whole numbers, and gaps
        value = int(value) if value.is_integer() else None if value != value else value
    if isinstance(value, list | dict):
        raise LineError(line, f"'{column}' must be one value, but is {json.dumps(value)[:40]}")
    text = "" if value is None else unicodedata.normalize("NFC", str(value)).strip()
    if not text:
        raise LineError(line, f"this row has no '{column}'")
    return text.encode(errors="replace").decode()


def warn_of_lookalikes(file: Path, first_lines: dict[str, int]) -> None:
    seen: dict[str, str] = {}
    for label, line in first_lines.items():
        other = seen.setdefault(unicodedata.normalize("NFKC", label).casefold().removesuffix(".0").rstrip("."), label)
        if other != label:
            warn(f"{file}:{line}: warning: '{label}' and '{other}' count as two labels")


def read_examples(file: Path, text_column: str, label_column: str, encoding: str) -> list[Example]:
    content = read_text(file, encoding)
    is_json = file.suffix.lower() in (".jsonl", ".ndjson", ".json") or content.lstrip().startswith("{")
    csv.field_size_limit(len(content))
    lines = io.StringIO(content).readlines()
    examples: list[Example] = []
    first_lines: dict[str, int] = {}
    try:
        records = (json_records if is_json else table_records)(lines, [*map(column_name, (text_column, label_column))])
        for line, text, label in records:
            examples.append(Example(cell_text(line, text_column, text), cell_text(line, label_column, label)))
            first_lines.setdefault(examples[-1].label, line)
    except LineError as error:
        raise BadInputError(f"{file}:{error}") from error
    if len(first_lines) < 2:
        raise BadInputError(f"{file}: a classifier needs at least two labels, but the file has {list(first_lines)}")
    warn_of_lookalikes(file, first_lines)
    return examples
