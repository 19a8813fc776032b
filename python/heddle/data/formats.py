"""Picks a file's reader, and gives its rows or its text."""

import re
from collections.abc import Callable, Iterator

from heddle.data.files import DataFile
from heddle.data.readers import delimited, json_rows, parquet, text, workbook
from heddle.data.readers.tables import Columns, Record

Reader = Callable[[DataFile, Columns], Iterator[Record]]

TEXT_COLUMN = "text"
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# A file with one of these suffixes holds rows or texts, so a folder is never read without it.
DATA_SUFFIXES = (
    ".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".parquet", ".arrow", ".feather", ".avro", ".orc",
    ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers", ".pdf", ".doc", ".docx", ".odt", ".pages", ".pptx", ".epub",
    ".zip", ".tar", ".tgz", ".7z", ".rar",
)  # fmt: skip
JSON_START = re.compile(r"""(\[\s*)?\{\s*["']""")


def reader_of(file: DataFile) -> Reader:
    """The reader for a file, if it is a table."""
    if parquet.is_parquet(file):
        return parquet.records
    if workbook.is_workbook(file):
        return workbook.records
    is_json = JSON_START.match(text.opening(file)) or file.suffix in JSON_SUFFIXES
    return json_rows.records if is_json else delimited.records


def records(file: DataFile, columns: Columns) -> Iterator[Record]:
    return reader_of(file)(file, columns)


def is_plain_text(file: DataFile, reader: Reader, columns: Columns) -> bool:
    """Whether the file is taken as it is, rather than by its columns."""
    if reader in (parquet.records, workbook.records) or file.suffix in (*JSON_SUFFIXES, *DATA_SUFFIXES):
        return False
    if reader is json_rows.records:
        may_be_text = file.suffix != "" and [TEXT_COLUMN] in columns.shapes
        return may_be_text and not columns.shape_in(next(json_rows.objects(file))[1])
    # A pipe has no suffix. Prose may start with a column's name too, but has spaces after its commas.
    header = delimited.first_header(file, columns)
    return len(header) < 2 or any(cell.startswith(" ") for cell in header)


def records_or_text(file: DataFile, columns: Columns) -> Iterator[Record | Iterator[str]]:
    """Each row of a table, or else the whole text as one item, which is read in chunks."""
    reader = reader_of(file)
    if is_plain_text(file, reader, columns):
        yield text.chunks(file)
    else:
        yield from reader(file, columns)


def is_list_of_lines(file: DataFile, reader: Reader, columns: Columns) -> bool:
    """Whether each line is one text. A first line that is only a column's name makes a table of one column."""
    return is_plain_text(file, reader, columns) and len(delimited.first_header(file, columns)) != 1


def column_or_lines(file: DataFile, column: str) -> Iterator[str]:
    """The text of each row of a table, or else each line that is not blank."""
    reader, columns = reader_of(file), Columns([[column]])
    if is_list_of_lines(file, reader, columns):
        return (line for line in text.lines(file) if line.strip())
    return (record.text(column) for record in reader(file, columns))
