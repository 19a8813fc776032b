"""Decodes a file as text, with LF line ends."""

import codecs
import contextlib
import io
from collections.abc import Iterable, Iterator
from typing import TextIO

from heddle.data.files import DataFile
from heddle.data.messages import BadInputError, EmptyFileError, UnusableFileError

CHUNK = 1 << 16  # One read takes this many characters.
TEXT_SUFFIXES = (".txt", ".md", ".json")

# UTF-32's marks come first, since one of them starts with UTF-16's.
BYTE_ORDER_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}
# These start a zip file (as most documents are), an old Office file, and a PDF.
DOCUMENT_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF")

# Invalid bytes become a character that no valid text holds, so that the error can name their line.
INVALID = "\udcff"
codecs.register_error("heddle", lambda error: (INVALID, error.end))


def encoding_of(file: DataFile) -> str:
    """A byte order mark outranks `data.encoding`."""
    for marks, encoding in BYTE_ORDER_MARKS.items():
        if file.head.startswith(marks):
            return encoding
    try:
        "a".encode(file.encoding)
    except (LookupError, ValueError) as error:
        raise BadInputError(f"data.encoding: unknown encoding '{file.encoding}'") from error
    encoding = codecs.lookup(file.encoding).name
    return f"{encoding}-le" if encoding in ("utf-16", "utf-32") else encoding


@contextlib.contextmanager
def open_text(file: DataFile, newline: str | None = None) -> Iterator[TextIO]:
    with file.open() as stream:
        yield io.TextIOWrapper(stream, encoding_of(file), errors="heddle", newline=newline)


def checked(file: DataFile, pieces: Iterable[str]) -> Iterator[str]:
    line = 1
    for number, piece in enumerate(pieces):
        if "\0" in piece:
            line += piece.count("\n", 0, piece.index("\0"))
            raise (BadInputError if number or file.suffix in TEXT_SUFFIXES else UnusableFileError)(
                f"{file}:{line}: a NUL byte, so this is not text in {encoding_of(file)}, nor is it Parquet or .xlsx. "
                "Remove the byte, unpack an archive, or name the encoding, such as data.encoding=utf-16"
            )
        if INVALID in piece:
            line += piece.count("\n", 0, piece.index(INVALID))
            raise BadInputError(
                f"{file}:{line}: not valid {encoding_of(file)}; "
                "save it as UTF-8, or name its encoding, such as data.encoding=cp1252"
            )
        line += piece.count("\n")
        yield piece


def chunks(file: DataFile) -> Iterator[str]:
    with open_text(file) as stream:
        yield from checked(file, iter(lambda: stream.read(CHUNK), ""))


def lines(file: DataFile, newline: str | None = None) -> Iterator[str]:
    """As in `open`, an empty `newline` keeps the file's own line ends."""
    with open_text(file, newline) as stream:
        yield from checked(file, stream)


def opening(file: DataFile) -> str:
    """The start of the text, after any white space. It refuses a file that holds no text."""
    if file.head.startswith(DOCUMENT_SIGNATURES):
        raise UnusableFileError(
            f"{file} is a document, an archive, or an old or locked workbook; "
            "unpack it, or save it as plain text or CSV"
        )
    for chunk in chunks(file):
        if not chunk.isspace():
            return chunk.lstrip()
    raise EmptyFileError(f"{file} is empty")
