"""What preparation tells the user: errors, warnings and exit statuses."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

# Exit statuses. After the first, heddle-finetune goes on with its --fallback.
UNREACHABLE = 3
LACKS_PACKAGES = 4

# The package of each module that a run may import. No others are ever installed.
PACKAGES = {
    "huggingface_hub": "huggingface_hub",
    "jinja2": "jinja2",
    "openpyxl": "openpyxl",
    "PIL": "pillow",
    "pyarrow": "pyarrow",
    "skimage": "scikit-image",
    "tokenizers": "tokenizers<1",
    "transformers": "transformers",
}

WARNINGS = "warnings.txt"

_held: list[dict[str, None]] = []  # Each `holding_warnings` that is in force has an ordered set here.


class BadInputError(Exception):
    """An error whose message is all that the user needs."""


class UnusableFileError(BadInputError):
    """A file is not the data that the run wants, as its start shows. In a folder, such a file may be skipped."""


class EmptyFileError(BadInputError):
    """A file holds only white space, so a folder loses nothing without it."""


def with_options(message: str) -> str:
    """heddle-predict takes as options what a run takes as keys."""
    return message.replace("data.encoding", "--encoding").replace("data.text_column", "--text-column")


@contextlib.contextmanager
def blaming(key: str | None) -> Iterator[None]:
    """Puts another key in the place of `data.path` in the readers' errors. Without a key, they name no config."""
    try:
        yield
    except BadInputError as error:
        fault = str(error).removeprefix("data.path: ")
        raise BadInputError(f"{key}: {fault}" if key else with_options(fault)) from error


def printable(message: str) -> str:
    """Spells out control characters, which a label or a file's name may hold and a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in message)


def say(message: str) -> None:
    print(f"heddle: {printable(message)}", file=sys.stderr)


def package_of(missing: ModuleNotFoundError) -> str | None:
    return PACKAGES.get((missing.name or "").partition(".")[0])


def report_missing(missing: ModuleNotFoundError) -> int:
    """Names the package to install, and gives the exit status."""
    package = package_of(missing)
    say(f"this run needs the Python package {package}" if package else f"python3 is incomplete: {missing}")
    return LACKS_PACKAGES if package else 1


def warn(message: str) -> None:
    """Reports a doubt about the data, at once unless warnings are being held."""
    if _held:
        _held[-1][printable(message)] = None
    else:
        say(message)


class Warnings:
    """Gathers warnings of one kind, so that a large file cannot flood the terminal with them."""

    SHOWN = 5

    def __init__(self) -> None:
        self.first: list[str] = []
        self.count = 0

    def add(self, message: str) -> None:
        self.count += 1
        if self.count <= self.SHOWN:
            self.first.append(message)

    def report(self) -> None:
        if self.count > self.SHOWN:
            self.first[-1] += f" (and {self.count - self.SHOWN} more of this kind)"
        for message in self.first:
            warn(message)


@contextlib.contextmanager
def holding_warnings() -> Iterator[dict[str, None]]:
    """Collects warnings without repeats, since data may be read twice. It shows them only before an error."""
    _held.append({})
    try:
        yield _held[-1]
    except BadInputError:
        for message in _held[-1]:
            say(message)
        raise
    finally:
        _held.pop()


@contextlib.contextmanager
def saving_warnings(folder: Path) -> Iterator[None]:
    """Saves warnings beside the prepared files, so that a run which finds those in the cache shows them too."""
    with holding_warnings() as messages:
        yield
    (folder / WARNINGS).write_text("".join(f"{message}\n" for message in messages), "utf-8")


def show_warnings(folder: Path) -> None:
    for message in (folder / WARNINGS).read_text("utf-8").splitlines():
        say(message)
