"""A run's data: what is at `data.path`, or else the built-in data."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from heddle.data import Config, builtin, formats
from heddle.data.files import DataFile, copy_of, files_below, single_file
from heddle.data.formats import Document
from heddle.data.labelled import Example, examples_of
from heddle.data.messages import BadInputError, UnusableFileError, Warnings, holding_warnings
from heddle.data.readers.tables import column_name

Item = TypeVar("Item")

# Of the keys under `data`, these decide what is prepared from the source.
KEYS = ("builtin", "encoding", "text_column", "label_column", "tokenizer", "sequence_length", "image_size")


def path_of(config: Config) -> Path:
    # Path.expanduser would throw for a name such as "~draft.txt".
    return Path(os.path.expanduser(config["data"]["path"]))  # noqa: PTH111


def version_of(file: Path) -> object:
    try:
        status = file.stat()
    except OSError:  # The file's reader reports that.
        return None
    return file.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def contents_fingerprint(config: Config) -> object:
    if config["task"] == "autoencoder":
        return [(file, version_of(file)) for file in image_files(config)]
    if config["data"]["path"] is None:
        return builtin.LIBRARY, sys.version
    path = path_of(config)
    if path.is_dir():
        return path, [(file, version_of(file)) for file in files_below(path)]
    file = single_file(path, config["data"]["encoding"])
    return (file.suffix, copy_of(path).digest) if path.is_fifo() else version_of(path)


def fingerprint(config: Config) -> object:
    """A value whose `repr` changes whenever the data, or the way to read it, does. Only a pipe is read for it."""
    with holding_warnings():  # The same ones come again when the data is read.
        return config["task"], [config["data"].get(key) for key in KEYS], contents_fingerprint(config)


def read_each_file(config: Config, read: Callable[[DataFile], Iterable[Item]]) -> Iterator[Item]:
    path, encoding = path_of(config), config["data"]["encoding"]
    if not path.is_dir():
        yield from read(single_file(path, encoding))
        return
    skipped = Warnings()
    for file in files_below(path):
        try:
            if not file.is_file():
                raise UnusableFileError(f"{file}: it is not a regular file")
            if file.stat().st_size > 0:
                yield from read(DataFile(file, file, encoding))
        except UnusableFileError as error:
            skipped.add(f"skipped {error}")
    skipped.report()


def documents(config: Config) -> Iterator[Document]:
    """The texts that a language model trains on."""
    data = config["data"]
    if data["path"] is None:
        yield [builtin.python_docs()] if data["builtin"] == "python_docs" else builtin.python_source()
        return
    column = column_name(data.get("text_column", formats.TEXT_COLUMN))
    found = read_each_file(config, lambda file: formats.documents(file, column))
    if (first := next(found, None)) is None:
        raise BadInputError(f"data.path: {path_of(config)} holds no text")
    yield first
    yield from found


def examples(config: Config) -> Iterable[Example]:
    """The labelled texts that a classifier trains on."""
    data = config["data"]
    if data["path"] is None:
        return builtin.docstrings_by_package()
    columns = [column_name(data["text_column"]), column_name(data["label_column"])]
    return examples_of(read_each_file(config, lambda file: formats.records(file, columns)), columns, path_of(config))


def image_files(config: Config) -> list[Path]:
    if config["data"]["path"] is None:
        return builtin.photographs()
    folder = path_of(config).resolve()
    if not folder.is_dir():
        raise BadInputError(f"data.path: {folder} is not a folder of images")
    return files_below(folder)
