"""Reads Excel's .xlsx with openpyxl."""

import itertools
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from heddle.data.files import DataFile
from heddle.data.messages import warn
from heddle.data.readers.tables import TITLE_ROWS, Columns, Header, Record, cell_text, no_header

# openpyxl warns of styles and extensions that it would not save, and nothing is saved here.
warnings.filterwarnings("ignore", module="openpyxl")


def is_workbook(file: DataFile) -> bool:
    if not file.head.startswith(b"PK\x03\x04"):
        return False
    if file.suffix in (".xlsx", ".xlsm"):
        return True
    with file.open() as stream:
        return zipfile.is_zipfile(stream) and "xl/workbook.xml" in zipfile.ZipFile(stream).namelist()


def rows_of(file: DataFile, sheet: Any) -> Iterator[tuple[str, list[str]]]:
    """Each row of a sheet, after its place."""
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # Some programs record a wrong size, at which openpyxl would stop.
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        place = f"{file}: sheet '{sheet.title}', row {number}"
        # Excel spells a control character as _x000D_.
        yield place, [unescape(cell_text(place, "", value)).replace("\r\n", "\n") for value in values]


def records(file: DataFile, columns: Columns) -> Iterator[Record]:
    """The rows of the first sheet that has the columns. Hidden sheets come last."""
    import openpyxl

    with file.open() as stream:
        sheets = openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets
        tables, titles = [], []
        for sheet in sorted(sheets, key=lambda sheet: sheet.sheet_state != "visible"):
            rows = rows_of(file, sheet)
            for place, cells in itertools.islice(rows, TITLE_ROWS):
                if columns.shape_in(cells):
                    tables.append((place, cells, rows))
                    break
                titles.append(cells)
        if not tables:
            start = next((", ".join(cells) for cells in titles if any(cells)), "")
            raise no_header(str(file), start, columns)
        (place, cells, rows), *others = tables
        for other, _, _ in others:
            warn(f"{other}: warning: this sheet has the columns too, but only the first that has them is read")
        header = Header(place, cells, columns)
        yield from (Record(place, header.wanted(cells)) for place, cells in rows if header.is_data(cells))
