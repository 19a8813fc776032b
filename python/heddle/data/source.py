"""A run's data: what is at `data.path`, or else the built-in data, and what is at `data.eval_path`."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from heddle.data import Config, builtin, formats
from heddle.data.files import DataFile, copy_of, files_below, single_file
from heddle.data.labelled import Example, examples_of, tidied
from heddle.data.messages import BadInputError, EmptyFileError, UnusableFileError, Warnings, blaming, holding_warnings
from heddle.data.readers.tables import Columns, Record, column_name
from heddle.data.rows import Chat, Completion, Row, Text, columns_for, rows_of

Item = TypeVar("Item")

# Of the keys under `data`, these decide what is prepared from the source.
KEYS = ("builtin", "encoding", "text_column", "label_column", "tokenizer", "image_size")
ABOUT_THE_DATA = re.compile(r"readme|licen[cs]e", re.IGNORECASE)


def path_of(config: Config) -> Path:
    # Path.expanduser would throw for a name such as "~draft.txt".
    return Path(os.path.expanduser(config["data"]["path"]))  # noqa: PTH111


def for_eval(config: Config) -> Config | None:
    """The config that reads `data.eval_path` in place of `data.path`, if the run has one."""
    data = config["data"]
    if data.get("eval_path") is None:
        return None
    return config | {"data": data | {"path": data["eval_path"], "eval_path": None, "training_path": data["path"]}}


def files_in(folder: Path, config: Config) -> list[Path]:
    """The files of a source's folder. Training leaves out the files of evaluation that lie there, and the reverse."""
    files, other = files_below(folder), config["data"].get("eval_path") or config["data"].get("training_path")
    if other is None or folder.resolve().is_relative_to(inner := path_of({"data": {"path": other}}).resolve()):
        return files
    taken = {file.resolve() for file in (files_below(inner) if inner.is_dir() else [inner])}
    return [file for file in files if file.resolve() not in taken]


def write_eval(config: Config, folder: Path, write: Callable[[Config, Path], None]) -> None:
    """Has `write` prepare `data.eval_path` in the subfolder `eval`, if the run has one."""
    if scored := for_eval(config):
        (folder / "eval").mkdir()
        with blaming("data.eval_path"):
            write(scored, folder / "eval")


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
        return path, [(file, version_of(file)) for file in files_in(path, config)]
    file = single_file(path, config["data"]["encoding"])
    return (file.suffix, copy_of(path).digest) if path.is_fifo() else version_of(path)


def fingerprint(config: Config) -> object:
    """A value whose `repr` changes whenever the data, or the way to read it, does. Only a pipe is read for it."""
    with holding_warnings():  # The same ones come again when the data is read.
        contents = [contents_fingerprint(config)]
        if scored := for_eval(config):
            with blaming("data.eval_path"):
                contents.append(contents_fingerprint(scored))
    keys = (*KEYS, "sequence_length") if config["task"] == "classification" else KEYS
    return config["task"], [config["data"].get(key) for key in keys], contents


def read_each_file(config: Config, read: Callable[[DataFile], Iterable[Item]]) -> Iterator[Item]:
    path, encoding = path_of(config), config["data"]["encoding"]
    if not path.is_dir():
        yield from read(single_file(path, encoding))
        return
    unusable: dict[DataFile, UnusableFileError] = {}
    suffixes = {*formats.DATA_SUFFIXES}
    for file in (DataFile(name, name, encoding) for name in files_in(path, config)):
        try:
            if not file.path.exists():
                raise BadInputError(f"{file} is a link to a file that is gone; restore or remove it")
            if not file.path.is_file():
                raise UnusableFileError(f"{file}: it is not a regular file")
            yield from read(file)
            suffixes.add(file.suffix)
        except EmptyFileError:
            continue
        except UnusableFileError as error:
            unusable[file] = error
    skipped = Warnings()
    for file, fault in unusable.items():
        # A file with the data's own suffix may be a part without its header. JSON shows by itself what it is.
        if file.suffix in suffixes - {".json"} and not ABOUT_THE_DATA.match(file.name.name):
            raise BadInputError(f"{fault}. If it is not part of the data, move it out of {path}") from fault
        skipped.add(f"skipped {fault}")
    skipped.report()


def language_items(config: Config) -> Iterator[Record | Iterator[str]]:
    columns = columns_for(column_name(config["data"].get("text_column", formats.TEXT_COLUMN)))
    return read_each_file(config, lambda file: formats.records_or_text(file, columns))


def has_rows(config: Config) -> bool:
    """Whether a language model's data is made of examples, rather than of plain text alone."""
    if config["data"]["path"] is None:
        return bool(config["data"]["builtin"] == "python_questions")
    with holding_warnings():  # The same ones come again when the data is read.
        return any(isinstance(item, Record) for item in language_items(config))


def builtin_rows(name: str, can_chat: bool) -> Iterator[Row]:
    if name != "python_questions":
        yield Text([builtin.python_docs()] if name == "python_docs" else builtin.python_source())
        return
    for question, answer in builtin.python_questions().items():
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        yield Chat("data.builtin", messages) if can_chat else Completion(question, f" {answer}")


def rows(config: Config, can_chat: bool = False) -> Iterator[Row]:
    """What a language model trains on. A plain file is one text."""
    if config["data"]["path"] is None:
        yield from builtin_rows(config["data"]["builtin"], can_chat)
        return
    found = rows_of(language_items(config))
    if (first := next(found, None)) is None:
        raise BadInputError(f"data.path: {path_of(config)} holds no text")
    yield first
    yield from found


def examples(config: Config, is_eval: bool = False) -> Iterable[Example]:
    """The labelled texts that a classifier trains or is scored on."""
    data = config["data"]
    if data["path"] is None:
        return builtin.docstrings_by_package()
    names = [column_name(data["text_column"]), column_name(data["label_column"])]
    advice = "Name the columns so, or set data.text_column and data.label_column"
    columns = Columns([names], advice=advice, label=names[1])
    records = read_each_file(config, lambda file: formats.records(file, columns))
    return examples_of(records, names, path_of(config), is_eval)


def unlabelled_texts(config: Config) -> Iterator[str]:
    """The texts that a classifier is asked to label."""
    column = column_name(config["data"]["text_column"])
    return map(tidied, read_each_file(config, lambda file: formats.column_or_lines(file, column)))


def image_files(config: Config) -> list[Path]:
    if config["data"]["path"] is None:
        return builtin.photographs()
    folder = path_of(config).resolve()
    if not folder.is_dir():
        raise BadInputError(f"data.path: {folder} is not a folder of images")
    return files_in(folder, config)
