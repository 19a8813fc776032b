"""Reads a user's text file."""

import codecs
from pathlib import Path

from heddle.data.messages import BadInputError


def read_text(file: Path, encoding: str) -> str:
    """With LF line ends. A byte order mark outranks `encoding`."""
    try:
        content = file.expanduser().read_bytes()
    except OSError as error:
        raise BadInputError(f"data.path: cannot read {file}: {error.strerror}") from error
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"%PDF")):
        raise BadInputError(f"{file} is a workbook, a document or an archive; save it as plain text or CSV")
    marks = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
    encoding = next((name for mark, name in marks.items() if content.startswith(mark)), encoding)
    advice = "save it as UTF-8, or name its encoding, such as data.encoding=cp1252"
    try:
        text = content.decode(encoding)
    except LookupError as error:
        raise BadInputError(f"data.encoding: unknown encoding '{encoding}'") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BadInputError(f"{file}:{line}: not valid {encoding}; {advice}") from error
    if "\0" in text:
        raise BadInputError(f"{file} is not text in {encoding}; {advice}")
    if not text.strip():
        raise BadInputError(f"{file} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")
