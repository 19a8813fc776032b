"""Reads Excel's .xlsx with openpyxl."""

import itertools
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from heddle.data.files import DataFile
from heddle.data.messages import BadInputError
from heddle.data.readers.tables import TITLE_ROWS, Columns, Header, Record, cell_text, no_header

# openpyxl warns of styles and extensions that it would not save, and nothing is saved here.
warnings.filterwarnings("ignore", module="openpyxl")


def is_workbook(file: DataFile) -> bool:
    if not file.head.startswith(b"PK\x03\x04"):
        return False
    with file.open() as stream:
        is_named = file.suffix in (".xlsx", ".xlsm")
        return is_named or (zipfile.is_zipfile(stream) and "xl/workbook.xml" in zipfile.ZipFile(stream).namelist())


def rows_of(sheet: Any) -> Any:
    sheet.reset_dimensions()  # Some programs record a wrong size, at which openpyxl would stop.
    return sheet.iter_rows()


def texts_of(row: Any) -> list[str]:
    from openpyxl.utils.escape import unescape  # Excel spells a control character as _x000D_.

    return [unescape(cell_text("", "", cell.value)).replace("\r\n", "\n") for cell in row]


def find_table(file: DataFile, sheets: list[Any], columns: Columns) -> tuple[Any, int, Header]:
    """The sheet that has the columns, the number of its header's row, and that header. Hidden sheets come last."""
    tables, start = [], ""
    for sheet in sheets:
        top = [texts_of(row) for row in itertools.islice(rows_of(sheet), TITLE_ROWS)]
        start = start or next((", ".join(cells) for cells in top if any(cells)), "")
        if number := next((number for number, cells in enumerate(top, 1) if columns.shape_in(cells)), 0):
            place, above = f"{file}: sheet '{sheet.title}', row {number}", top[number - 2] if number > 1 else []
            tables.append((sheet, number, Header(place, top[number - 1], columns, above)))
    tables = [table for table in tables if table[0].sheet_state == "visible"] or tables
    if not tables:
        raise no_header(str(file), start, columns)
    if len(tables) > 1:
        titles = " and ".join(f"'{sheet.title}'" for sheet, _, _ in tables)
        raise BadInputError(f"{file}: the sheets {titles} all have the columns; join them, or hide all but one")
    return tables[0]


def records(file: DataFile, columns: Columns) -> Iterator[Record]:
    import openpyxl

    with file.open() as stream:
        # openpyxl gives a formula or its saved value, but not both.
        values, formulas = (openpyxl.load_workbook(stream, read_only=True, data_only=only) for only in (True, False))
        # A library that computes no formulas may save 0 for each, and ask Excel to compute them.
        unsaved = (None, 0) if b'fullCalcOnLoad="1"' in zipfile.ZipFile(stream).read("xl/workbook.xml") else (None,)
        sheet, skipped, header = find_table(file, values.worksheets, columns)
        rows = enumerate(zip(rows_of(sheet), rows_of(formulas[sheet.title]), strict=True), 1)
        for number, (row, typed) in itertools.islice(rows, skipped, None):
            place = f"{file}: sheet '{sheet.title}', row {number}"
            for column, at in (item for item in header.positions.items() if item[1] < len(row)):
                if row[at].data_type == "e":
                    raise BadInputError(f"{place}: '{column}' is the error {row[at].value}; correct or remove the row")
                if (typed[at].data_type, row[at].data_type) == ("f", "n") and row[at].value in unsaved:
                    advice = "open the file in a spreadsheet program and save it, or store the cell as text"
                    raise BadInputError(f"{place}: '{column}' is a formula with no saved value; {advice}")
            if header.is_data(place, cells := texts_of(row)):
                yield Record(place, header.wanted(cells))
