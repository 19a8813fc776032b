"""Runs the Python tests that are marked `gpu`. pytest-xdist shares them out among its workers."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from processes import Processes
from results import Outcome, Results, lacked_memory

NO_TEST_MATCHED = 5  # It is an exit status of pytest.


def run(
    processes: Processes, results: Results, workers: int, words: list[str], scratch: Path, alone: Sequence[str] = ()
) -> list[str]:
    """Returns the tests that ran out of the GPU's memory, which have no result yet. Given those as `alone`, it judges
    them and no others."""
    if workers < 1:
        return []
    # The other files are not even imported, since they may need packages that a machine for GPU tests lacks.
    files = sorted((processes.folder / "tests").rglob("test_*.py"))
    files = [file for file in files if re.search(r"\bdevice\b|mark\.(gpu|hopper)", file.read_text())]
    parts = [name.partition("::") for name in alone]
    named = [f"{file}::{test}" for stem, _, test in parts for file in files if file.stem == stem]
    report = scratch / ("alone.xml" if alone else "python.xml")
    command = [
        *(sys.executable, "-m", "pytest", "-v", "--tb=short", "--color=no", "-p", "no:cacheprovider"),
        *("-p", "xdist.plugin", f"--numprocesses={workers}", "--dist=worksteal"),
        *(f"--junitxml={report}", "-o", "junit_logging=system-err"),
        *(f"--basetemp={scratch / 'python'}", "--continue-on-collection-errors"),
        *("-m", "gpu", "-k", " or ".join(words), *(named or map(str, files))),
    ]
    # The workers must list the tests in one order, which for a set depends on the hash seed.
    ended = processes.run(command, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTHONHASHSEED="0", PYTHONUNBUFFERED="1")
    cases = [*ElementTree.parse(report).iter("testcase")] if report.exists() else []
    has_failed, out_of_memory = False, []
    for case in cases:
        name = "::".join(filter(None, [case.get("classname", "").rpartition(".")[2], case.get("name")]))
        faults = [*case.findall("failure"), *case.findall("error")]
        notes = [*faults, *case.findall("system-err")] if faults else case.findall("skipped")
        output = "\n".join(note.text or note.get("message", "") for note in notes)
        has_failed |= bool(faults)
        if not alone and faults and lacked_memory(output):
            out_of_memory.append(name)
        elif name:  # A test that was interrupted has no name.
            outcome: Outcome = "failed" if faults else "skipped" if notes else "passed"
            results.add(name, outcome, output, float(case.get("time", 0)))
    if ended.status not in (0, 1 if has_failed else 0, NO_TEST_MATCHED if words else 0):
        results.add("pytest", "failed", f"It ended with status {ended.status}.\n{ended.output[-2500:]}")
    print(f"{ended.seconds:7.1f} s  {len(cases)} Python tests, on {workers} workers")
    return out_of_memory


def repeat_alone(processes: Processes, results: Results, names: list[str], scratch: Path) -> None:
    """A test that ran out of memory may have lost it to its neighbours, so it is judged without them."""
    for name in names:
        print(f"{name} ran out of memory beside the others, and runs again alone.")
    if names:
        run(processes, results, 1, [], scratch, alone=names)
