"""A run's data: what is at `data.path`, or else the built-in data."""

import sys
import uuid
from pathlib import Path

from heddle.data import Config, builtin
from heddle.data.images import find_images
from heddle.data.tables import Example, read_examples
from heddle.data.text import read_text

# Of the keys under `data`, these decide what is prepared from the source.
KEYS = ("builtin", "encoding", "text_column", "label_column", "tokenizer", "sequence_length", "image_size")


def version_of(file: Path) -> object:
    if not file.is_file():
        return uuid.uuid4() if file.is_fifo() else None
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def fingerprint(config: Config) -> object:
    """A value whose `repr` changes whenever the data, or the way to read it, does. Taking it reads no file."""
    data = config["data"]
    keys = config["task"], [data.get(key) for key in KEYS]
    if config["task"] == "autoencoder":
        files = image_files(config)
    elif data["path"] is None:
        return keys, builtin.LIBRARY, sys.version
    else:
        files = [Path(data["path"]).expanduser()]
    return keys, [(file.absolute(), version_of(file)) for file in files]


def text(config: Config) -> str:
    data = config["data"]
    if data["path"] is None:
        return builtin.python_docs() if data["builtin"] == "python_docs" else builtin.python_source()
    return read_text(Path(data["path"]), data["encoding"])


def examples(config: Config) -> list[Example]:
    data = config["data"]
    if data["path"] is None:
        return builtin.docstrings_by_package()
    return read_examples(Path(data["path"]), data["text_column"], data["label_column"], data["encoding"])


def image_files(config: Config) -> list[Path]:
    path = config["data"]["path"]
    return builtin.photographs() if path is None else find_images(Path(path))
