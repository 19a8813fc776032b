"""What preparation tells the user: errors, warnings and exit statuses."""

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import TextIO

# scripts/finetune acts on these exit statuses.
UNREACHABLE = 3
LACKS_PACKAGES = 4

WARNINGS = "warnings.txt"

_warnings_file: ContextVar[TextIO | None] = ContextVar("warnings_file", default=None)


class BadInputError(Exception):
    """Its message is all that the user needs."""


def printable(message: str) -> str:
    """Spells out control characters, which a label or a file's name may hold and a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in message)


def say(message: str) -> None:
    print(f"heddle: {printable(message)}", file=sys.stderr)


def warn(message: str) -> None:
    """Reports a doubt about the data, at once unless `keeping_warnings` is in force."""
    if file := _warnings_file.get():
        print(printable(message), file=file)
    else:
        say(message)


@contextlib.contextmanager
def keeping_warnings(folder: Path) -> Iterator[None]:
    """Saves warnings beside the prepared files, so that a run which finds those in the cache shows them too."""
    with (folder / WARNINGS).open("w", encoding="utf-8") as file:
        token = _warnings_file.set(file)
        try:
            yield
        except BadInputError:
            file.flush()
            show_warnings(folder)
            raise
        finally:
            _warnings_file.reset(token)


def show_warnings(folder: Path) -> None:
    with (folder / WARNINGS).open(encoding="utf-8") as file:
        for line in file:
            say(line.rstrip("\n"))
