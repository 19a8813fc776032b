"""Picks a file's reader, and gives its rows or its documents."""

import re
from collections.abc import Callable, Iterable, Iterator

from heddle.data.files import DataFile
from heddle.data.messages import UnusableFileError, warn
from heddle.data.readers import delimited, json_rows, parquet, text, workbook
from heddle.data.readers.tables import Columns, Record

Reader = Callable[[DataFile, Columns], Iterator[Record]]
Document = Iterable[str]  # A document is one text, in pieces of any length.

TEXT_COLUMN = "text"
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab")
JSON_START = re.compile(r"(\[\s*)?\{")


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


def is_plain_text(file: DataFile, reader: Reader, column: str) -> bool:
    """Whether a language model takes the file as it is, rather than a column of it."""
    if reader in (parquet.records, workbook.records) or file.suffix in JSON_SUFFIXES:
        return False
    if reader is delimited.records and file.suffix not in DELIMITED_SUFFIXES:
        return True
    try:
        next(reader(file, [column]), None)
    except UnusableFileError as error:
        if column != TEXT_COLUMN:
            raise
        warn(f"warning: {error}. As it is, the whole file counts as plain text")
        return True
    return False


def documents(file: DataFile, column: str) -> Iterator[Document]:
    """A plain text is one document. A table has one in each row whose text is not blank."""
    reader = reader_of(file)
    if is_plain_text(file, reader, column):
        yield text.chunks(file)
        return
    for _, (cell,) in reader(file, [column]):
        if cell.strip():
            yield [cell.replace("\r\n", "\n").replace("\r", "\n")]
