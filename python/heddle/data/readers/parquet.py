"""Reads Parquet with pyarrow."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from heddle.data.files import DataFile
from heddle.data.readers.tables import Columns, Header, Record, column_name, no_header

# A text may start with "PAR1" too, so this includes the first byte of the structure that follows it.
SIGNATURE = b"PAR1\x15"
BATCH_ROWS = 256
BUFFER_BYTES = 1 << 20  # Without a buffer pyarrow reads a row group at once, which may be the whole file.


def is_parquet(file: DataFile) -> bool:
    return file.head.startswith(SIGNATURE)


def as_json(value: Any) -> Any:
    """A nested value as it was before Parquet, which gives each object the keys of all the others, with nulls."""
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # It is a map.
        return {key: as_json(item) for key, item in value}
    return [*map(as_json, value)] if isinstance(value, list) else value


def records(file: DataFile, columns: Columns) -> Iterator[Record]:
    import pyarrow.parquet

    with file.open() as stream:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=BUFFER_BYTES, pre_buffer=False)
        names = table.schema_arrow.names
        if not columns.shape_in(names):
            raise no_header(str(file), ", ".join(names), columns)
        # A table that joins several kinds of rows has nulls in the columns that a row does not use.
        shapes = [shape for shape in columns.shapes if {*map(column_name, names)}.issuperset(shape)]
        kinds = [Header(str(file), names, replace(columns, shapes=[shape])).wanted(names) for shape in shapes]
        needed = [*{name: None for kind in kinds for name in kind.values()}]
        batches = table.iter_batches(BATCH_ROWS, columns=needed, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            shape = columns.shape_in(name for name in row if row[name] is not None) or shapes[0]
            wanted = kinds[shapes.index(shape)]
            yield Record(f"{file}: row {number}", {column: as_json(row[name]) for column, name in wanted.items()})
