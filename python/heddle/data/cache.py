"""Keeps prepared data under ~/.cache/heddle/, so that each run after the first finds it there."""

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path


def cached(key: object, fill: Callable[[Path], None]) -> Path:
    """A folder named after all that its contents depend on. `fill` writes them, the first time."""
    code = [file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py"))]
    digest = hashlib.sha256(repr((code, key)).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "heddle" / "prepared" / digest[:20]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the ranks of a run all come here
        if folder.exists() and (not (folder / "model").is_symlink() or (folder / "model" / "config.json").exists()):
            return folder
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            fill(draft)
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
    return folder
