"""Finds the files at `data.path`, and opens them through their compression."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import os
import re
import stat
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

from heddle.data.messages import BadInputError, warn

# File managers and Office leave these behind.
LITTER = re.compile(r"\..*|~\$.*|thumbs\.db|desktop\.ini|__macosx|lost\+found", re.IGNORECASE | re.DOTALL)
RUN_MARKS = {"metrics.jsonl", "held_out.jsonl"}
RUN_FILES = RUN_MARKS | {
    "adapter", "checkpoints", "config.resolved.yaml", "config.yaml", "loss.svg", "model", "reconstructions.png"
}  # fmt: skip

# A compressed file starts with its codec's signature. Python has a module for these, and pyarrow reads the next two.
PYTHON_CODECS = {"gzip": rb"\x1f\x8b", "bz2": rb"BZh\d1AY&SY", "lzma": rb"\xfd7zXZ\x00"}
ARROW_CODECS = {"zstd": rb"\x28\xb5\x2f\xfd", "lz4": rb"\x04\x22\x4d\x18"}
CODEC_SUFFIXES = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4"}

HEAD_BYTES = 16  # Enough for any signature.


def decompressed(stream: IO[bytes]) -> IO[bytes]:
    head = stream.read(HEAD_BYTES)
    stream.seek(0)
    for codec, signature in PYTHON_CODECS.items():
        if re.match(signature, head):
            stream = importlib.import_module(codec).open(stream)
    for codec, signature in ARROW_CODECS.items():
        if re.match(signature, head):
            import pyarrow

            stream = pyarrow.CompressedInputStream(stream, codec)
    return stream


@dataclass(frozen=True)
class DataFile:
    name: Path  # Messages use this name.
    path: Path  # The bytes are here, which is elsewhere for a pipe.
    encoding: str  # The encoding of a text without a byte order mark.

    def __str__(self) -> str:
        return str(self.name)

    @property
    def suffix(self) -> str:
        """The suffix that names the format, such as `.csv` for `DATA.CSV.gz`."""
        is_compressed = self.name.suffix.lower() in CODEC_SUFFIXES
        return Path(self.name.stem if is_compressed else self.name).suffix.lower()

    @functools.cached_property
    def head(self) -> bytes:
        """The first bytes, after decompression."""
        with self.open() as stream:
            return stream.read(HEAD_BYTES)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Gives the decompressed bytes, and names the file in whatever error a library raises while it reads them."""
        try:
            with self.path.open("rb") as raw, decompressed(raw) as stream:
                yield stream
        except (BadInputError, ImportError, MemoryError):
            raise
        except PermissionError as error:
            raise BadInputError(f"data.path: cannot read {self}: {error.strerror}") from error
        except Exception as error:  # The libraries' errors have no other base class in common.
            raise BadInputError(f"{self} is damaged or cut short: {error}") from error


class PipeCopy(NamedTuple):
    file: IO[bytes]
    digest: str


@functools.cache
def copy_of(pipe: Path) -> PipeCopy:
    """A pipe can be read only once, so its bytes go to a temporary file, which lasts as long as this process."""
    copy, digest = tempfile.TemporaryFile(), hashlib.sha256()  # noqa: SIM115
    with pipe.open("rb") as stream:
        while block := stream.read(1 << 20):
            copy.write(block)
            digest.update(block)
    copy.flush()
    return PipeCopy(copy, digest.hexdigest())


def single_file(path: Path, encoding: str) -> DataFile:
    """The file or pipe that `data.path` names."""
    try:
        status = path.stat()
    except OSError as error:
        refuse_unreadable(error)
    if path.parts in (("/", "dev", "stdin"), ("/", "dev", "fd", "0")):  # The config arrives there.
        raise BadInputError("data.path: cannot read standard input; name a pipe, such as <(command)")
    if stat.S_ISFIFO(status.st_mode):
        return DataFile(path, Path(f"/proc/self/fd/{copy_of(path).file.fileno()}"), encoding)
    if not stat.S_ISREG(status.st_mode):
        raise BadInputError(f"data.path: {path} is not a file, a folder or a pipe")
    return DataFile(path, path, encoding)


def refuse_unreadable(error: OSError) -> NoReturn:
    raise BadInputError(f"data.path: cannot read {error.filename}: {error.strerror}") from error


def files_below(root: Path) -> list[Path]:
    """Every file in a folder and below it, in order, without the hidden ones and those that a run wrote.

    Links to folders are followed last, so a folder that can be reached twice is read once, under its own name.
    """
    files: list[Path] = []
    seen: set[Path] = set()
    above = root.resolve().parents
    tops = deque([root])
    while tops:
        walk = os.walk(tops.popleft(), onerror=refuse_unreadable)
        for parent, folders, names in walk:
            target = Path(parent).resolve()
            if target in above:
                warn(f"skipped {parent}: it is a link to a folder that holds {root}")
            if target in above or target in seen:
                folders.clear()
                continue
            seen.add(target)
            written = RUN_FILES if RUN_MARKS.issubset(names) else set()
            folders[:] = sorted(name for name in folders if not LITTER.fullmatch(name) and name not in written)
            tops += (Path(parent, name) for name in folders if Path(parent, name).is_symlink())
            files += (Path(parent, name) for name in names if not LITTER.fullmatch(name) and name not in written)
    return sorted(files)
