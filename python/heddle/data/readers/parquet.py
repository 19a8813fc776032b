"""Reads Parquet with pyarrow."""

from collections.abc import Iterator

from heddle.data.files import DataFile
from heddle.data.readers.tables import Columns, Header, Record, no_header

# A text may start with "PAR1" too, so this includes the first byte of the structure that follows it.
SIGNATURE = b"PAR1\x15"
BATCH_ROWS = 256
BUFFER_BYTES = 1 << 20  # Without a buffer pyarrow reads a row group at once, which may be the whole file.


def is_parquet(file: DataFile) -> bool:
    return file.head.startswith(SIGNATURE)


def records(file: DataFile, columns: Columns) -> Iterator[Record]:
    import pyarrow.parquet

    with file.open() as stream:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=BUFFER_BYTES, pre_buffer=False)
        names = table.schema_arrow.names
        if not columns.shape_in(names):
            raise no_header(str(file), ", ".join(names), columns)
        wanted = Header(str(file), names, columns).wanted(names)
        batches = table.iter_batches(BATCH_ROWS, columns=list(wanted.values()), use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield Record(f"{file}: row {number}", {column: row[name] for column, name in wanted.items()})
