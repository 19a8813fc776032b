"""Keeps prepared data under ~/.cache/heddle/, so that each run after the first finds it there."""

import contextlib
import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path


def folder_for(key: object) -> Path:
    """The folder is named after all that its contents depend on, which includes this package's code."""
    code = [file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py"))]
    digest = hashlib.sha256(repr((code, key)).encode()).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    return cache / "heddle" / "prepared" / digest[:20]


def is_whole(folder: Path) -> bool:
    """The link to a pretrained model breaks when the hub's own cache is cleared."""
    return folder.exists() and (not (folder / "model").is_symlink() or (folder / "model" / "config.json").exists())


def remove_abandoned_drafts(cache: Path) -> None:
    """A preparation that was killed has left its draft, and no longer holds its lock."""
    for draft in cache.glob("*.partial"):
        with contextlib.suppress(OSError), draft.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(draft)


def cached(key: object, fill: Callable[[Path], None]) -> Path:
    """Returns the folder for `key`, whose contents `fill` writes the first time."""
    folder = folder_for(key)
    folder.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_drafts(folder.parent)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The ranks of a run all come here.
        if is_whole(folder):
            return folder
        draft = folder.with_suffix(".partial")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            fill(draft)
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder
