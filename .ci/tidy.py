"""usage: tidy.py BUILD_FOLDER CACHE_FOLDER

Runs clang-tidy on every C++ file of a finished build. A file is skipped while it, the project's headers that it
includes, its flags and the checks are those of an earlier clean run.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def sources_of(file: Path, found: set[Path]) -> set[Path]:
    if file not in found:
        found.add(file)
        for header, unity_part in re.findall(r'(?m)^#include (?:<heddle/(.*?)>|"(.*?)")', file.read_text()):
            sources_of(ROOT / (header or unity_part), found)
    return found


def flags_of(command: str) -> list[str]:
    """Without the compiler, the files, and what only g++ understands: its precompiled header and its OpenMP."""
    command = re.sub(r" (-Winvalid-pch|-fpch-preprocess|-fopenmp|-include \S*cmake_pch\S*|-o \S+ -c .*)", "", command)
    return shlex.split(command)[1:]


def is_clean(file: Path, flags: list[str], tools: bytes, cache: Path) -> bool:
    contents = b"".join(source.read_bytes() for source in sorted(sources_of(file, set())))
    stamp = cache / hashlib.sha256(tools + " ".join(flags).encode() + contents).hexdigest()
    if stamp.exists():
        return True
    done = subprocess.run(
        ["clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy", file, "--", *flags],
        capture_output=True,
        text=True,
    )
    if done.returncode != 0:
        print(done.stdout or done.stderr, flush=True)
        return False
    stamp.touch()
    return True


def main(build: Path, cache: Path) -> int:
    cache.mkdir(parents=True, exist_ok=True)
    tools = subprocess.check_output(["clang-tidy", "--version"]) + (ROOT / ".clang-tidy").read_bytes()
    entries = json.loads((build / "compile_commands.json").read_text())
    jobs = {Path(entry["file"]): flags_of(entry["command"]) for entry in entries}
    files = [file for file in jobs if "Unity" in file.parts or (file.suffix == ".cpp" and build not in file.parents)]
    files.sort(key=lambda file: -len(sources_of(file, set())))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts = list(pool.map(lambda file: is_clean(file, jobs[file], tools, cache), files))
    print(f"clang-tidy: {sum(verdicts)} of {len(verdicts)} files are clean")
    return 0 if verdicts and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), Path(sys.argv[2])))
