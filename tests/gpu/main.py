"""Runs the GPU tests of a finished build in parallel, and fails where one would skip."""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import archive
import cpp_tests
import python_tests
from processes import Processes
from results import Results

ROOT = Path(__file__).resolve().parents[2]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/test-gpu", description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", metavar="WORD", help="run only the tests whose names hold one of these, in any case")
    add("--pack", type=Path, metavar="FILE", help="run nothing, and pack the build for another machine, as a .tar.xz")
    add("--from", type=Path, metavar="FILE", dest="packed", help="test this archive in place of HEDDLE_BUILD_DIR")
    add("--jobs", type=int, default=4, metavar="N", help="processes for the C++ tests (4); 0 leaves those out")
    add("--python-jobs", type=int, default=4, metavar="N", help="further ones for the Python tests (4); likewise")
    add("--patience", type=float, default=120, metavar="SECONDS", help="a process silent for this long has hung (120)")
    add("--timeout", type=float, default=540, metavar="SECONDS", help="stop and report after this long (540)")
    return parser.parse_intermixed_args()


def find_cards() -> list[str]:
    """Each GPU's name and compute capability, from the driver. The library under test has no say in it."""
    command = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True).strip().splitlines()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"heddle: there is no GPU to test on: {error}")


def environment_for(build: Path) -> dict[str, str]:
    """A build from another machine has that machine's paths in it, so the loader is shown this one's LibTorch."""
    folders = [build]
    if (torch := importlib.util.find_spec("torch")) and torch.origin:
        package = Path(torch.origin).parent
        folders += [package / "lib", *(file.parent for file in package.parent.glob("nvidia/*/lib/libcudart.so.*"))]
    return os.environ | {
        "LD_LIBRARY_PATH": ":".join(filter(None, [*map(str, folders), os.environ.get("LD_LIBRARY_PATH")])),
        "HEDDLE_BUILD_DIR": str(build),
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "OMP_NUM_THREADS": "1",
    }


def run_tests(build: Path, scratch: Path, arguments: argparse.Namespace) -> bool:
    start = time.monotonic()
    cards = find_cards()
    print(f"Testing on {'; '.join(cards)}")
    if arguments.packed:
        build = archive.unpack(arguments.packed, scratch / "build")
    programs = archive.test_programs(build)
    if arguments.words:  # A few tests may be run from a build that has only their program.
        programs = [program for program in programs if program.exists()]
    results = Results(has_hopper=any(card.endswith(" 9.0") for card in cards))
    processes = Processes(ROOT, environment_for(build), arguments.patience, deadline=start + arguments.timeout)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: processes.stop())

    queue = cpp_tests.Queue(processes, results, arguments.jobs)
    queue.fill(programs, arguments.words)
    queue.run_huge()
    with ThreadPoolExecutor() as pool:
        python = pool.submit(python_tests.run, processes, results, arguments.python_jobs, arguments.words, scratch)
        queue.run_others()
        out_of_memory = python.result()
    queue.repeat_alone()
    python_tests.repeat_alone(processes, results, out_of_memory, scratch)
    return results.summarize(time.monotonic() - start)


def main() -> int:
    arguments = parse_arguments()
    build = Path(os.environ.get("HEDDLE_BUILD_DIR", ROOT / "build")).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.pack:
            archive.pack(build, arguments.pack, Path(scratch))
            return 0
        return 0 if run_tests(build, Path(scratch), arguments) else 1


if __name__ == "__main__":
    sys.exit(main())
