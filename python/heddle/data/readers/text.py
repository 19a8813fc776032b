"""Decodes a file as text, with LF line ends."""

import codecs
import io
from collections.abc import Callable, Iterable, Iterator
from typing import TextIO

from heddle.data.files import DataFile
from heddle.data.messages import BadInputError, EmptyFileError, UnusableFileError

CHUNK = 1 << 16  # The characters of one read.
TEXT_SUFFIXES = (".txt", ".md", ".json")

# UTF-32's marks come first, since one of them starts with UTF-16's.
BYTE_ORDER_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}
DOCUMENT_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF")  # zip (as most documents are), old Office, PDF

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


def decoded(file: DataFile, split: Callable[[TextIO], Iterable[str]], newline: str | None = None) -> Iterator[str]:
    line, encoding = 1, encoding_of(file)
    with file.open() as stream:
        for number, piece in enumerate(split(io.TextIOWrapper(stream, encoding, errors="heddle", newline=newline))):
            if "\0" in piece:
                line += piece.count("\n", 0, piece.index("\0"))
                raise (BadInputError if number or file.suffix in TEXT_SUFFIXES else UnusableFileError)(
                    f"{file}:{line}: a NUL byte, so this is not text in {encoding}, nor is it Parquet or .xlsx. "
                    "Remove the byte, unpack an archive, or name the encoding, such as data.encoding=utf-16"
                )
            if INVALID in piece:
                line += piece.count("\n", 0, piece.index(INVALID))
                advice = "save it as UTF-8, or name its encoding, such as data.encoding=cp1252"
                raise BadInputError(f"{file}:{line}: not valid {encoding}; {advice}")
            line += piece.count("\n")
            yield piece


def chunks(file: DataFile) -> Iterator[str]:
    return decoded(file, lambda stream: iter(lambda: stream.read(CHUNK), ""))


def lines(file: DataFile, newline: str | None = None) -> Iterator[str]:
    """As in `open`, an empty `newline` leaves the file's own line ends."""
    return decoded(file, iter, newline)


def opening(file: DataFile) -> str:
    """The start of the text, after any white space. A file that holds no text is refused."""
    if file.head.startswith(DOCUMENT_SIGNATURES):
        advice = "unpack it, or save it as plain text or CSV"
        raise UnusableFileError(f"{file} is a document, an archive, or an old or locked workbook; {advice}")
    if start := next(filter(None, map(str.lstrip, chunks(file))), ""):
        return start
    raise EmptyFileError(f"{file} is empty")
