"""Reads Parquet with pyarrow."""

from collections.abc import Iterator
from typing import Any

from heddle.data.files import DataFile
from heddle.data.readers.tables import Columns, Header, Record, column_name, no_header

BATCH_ROWS = 256
BUFFER_BYTES = 1 << 20  # Without a buffer pyarrow reads a row group at once, which may be the whole file.


def is_parquet(file: DataFile) -> bool:
    return file.head.startswith(b"PAR1\x15")  # A text may start with "PAR1" too, but not with the byte after it.


def as_json(value: Any) -> Any:
    """A nested value as it was before Parquet, which gives each object the keys of all the others, with nulls."""
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # Parquet's map type.
        return {key: as_json(item) for key, item in value}
    return [*map(as_json, value)] if isinstance(value, list) else value


def records(file: DataFile, columns: Columns) -> Iterator[Record]:
    import pyarrow.parquet

    with file.open() as stream:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=BUFFER_BYTES, pre_buffer=False)
        names = table.schema_arrow.names
        if not columns.shape_in(names):
            raise no_header(str(file), ", ".join(names), columns)
        Header(str(file), names, columns)  # Refuses a column that is named twice.
        needed = [name for name in names if column_name(name) in {*columns.optional}.union(*columns.shapes)]
        batches = table.iter_batches(BATCH_ROWS, columns=needed, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield columns.record_of(f"{file}: row {number}", {name: as_json(row[name]) for name in row})
