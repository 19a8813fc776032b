"""Runs the GoogleTest programs' GPU tests, which have "Cuda" in their names, in shards that workers take in turn."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from processes import Processes
from results import Outcome, Results, lacked_memory

# A process takes seconds to load LibTorch and to start on the GPU, so a shard is not cut smaller than this.
FEWEST_TESTS = 8
OUTCOMES: dict[str, Outcome] = {"OK": "passed", "FAILED": "failed", "SKIPPED": "skipped"}


class Shard(NamedTuple):
    program: Path
    names: list[str]


def is_huge(name: str) -> bool:
    """A test in a suite named Huge... takes most of the GPU's memory."""
    return "Huge" in name.partition(".")[0]


def names_in(listing: str) -> list[str]:
    names, suite = [], ""
    for heading, test in re.findall(r"^(?:(\S+\.)|  (\S+))(?:  # .*)?$", listing, re.MULTILINE):
        suite = heading or suite
        if suite and test:
            names.append(suite + test)
    return names


class Queue:
    def __init__(self, processes: Processes, results: Results, workers: int) -> None:
        self.processes = processes
        self.results = results
        self.workers = workers
        self.lock = threading.Lock()
        self.huge: list[Shard] = []
        self.waiting: dict[Path, list[str]] = {}
        self.out_of_memory: list[Shard] = []

    def fill(self, programs: list[Path], words: list[str]) -> None:
        if self.workers < 1:
            return
        with ThreadPoolExecutor(self.workers) as pool:
            for program, listed in zip(programs, pool.map(self.list_tests, programs), strict=True):
                names = [name for name in listed if not words or any(word.lower() in name.lower() for word in words)]
                self.huge.append(Shard(program, [name for name in names if is_huge(name)]))
                self.waiting[program] = [name for name in names if not is_huge(name)]

    def run_huge(self) -> None:
        """Nothing may run beside the huge tests, which would leave it no memory."""
        for shard in self.huge:
            self.run_shard(shard, is_alone=True)

    def run_others(self) -> None:
        with ThreadPoolExecutor(max(self.workers, 1)) as pool:
            for worker in [pool.submit(self.work) for _ in range(self.workers)]:
                worker.result()

    def repeat_alone(self) -> None:
        """A test that ran out of memory may have lost it to its neighbours, so it is judged without them."""
        for shard in self.out_of_memory:
            print(f"{shard.names[0]} ran out of memory beside the others, and runs again alone.")
            self.run_shard(shard, is_alone=True)

    def list_tests(self, program: Path) -> list[str]:
        if not program.exists():
            self.results.add(program.name, "failed", "The program is not built.")
            return []
        ended = self.processes.run([program, "--gtest_list_tests", "--gtest_filter=*Cuda*"])
        if ended.status != 0:
            self.results.add(program.name, "failed", ended.output)
        return names_in(ended.output)

    def work(self) -> None:
        while taken := self.take():
            self.run_shard(taken)

    def take(self) -> Shard | None:
        """Shards shrink with the queue, so that the workers end together. Each is spread evenly over a program's
        tests, since slow ones are neighbours."""
        with self.lock:
            remaining = sum(map(len, self.waiting.values()))
            if remaining == 0:
                return None
            program, names = max(self.waiting.items(), key=lambda item: len(item[1]))
            stride = max(len(names) // max(remaining // (2 * self.workers), FEWEST_TESTS), 1)
            shard = Shard(program, names[::stride])
            del names[::stride]
            return shard

    def run_shard(self, shard: Shard, is_alone: bool = False) -> None:
        names = list(shard.names)
        while names and not self.processes.is_stopped():
            count = len(names)
            ended = self.processes.run([shard.program, "--gtest_color=no", "--gtest_filter=" + ":".join(names)])
            _, *parts = re.split(r"\[ RUN      \] (\S+)\n", ended.output)
            all_ended_well = True
            for name, output in zip(parts[::2], parts[1::2], strict=True):
                names.remove(name)
                outcome, output, seconds = read_outcome(name, output, ended.status)
                all_ended_well &= outcome != "failed"
                if outcome == "failed" and lacked_memory(output) and not is_alone:
                    self.out_of_memory.append(Shard(shard.program, [name]))
                else:
                    self.results.add(name, outcome, output, seconds)
                # A kernel's fault fails every later call of its process, so the remaining tests get a new one.
                if outcome == "failed" and re.search("CUDA error|cudaError|illegal|misaligned|launch fail", output):
                    break
            print(f"{ended.seconds:7.1f} s  a shard of {count - len(names)} from {shard.program.name}")
            if len(names) == count or (all_ended_well and ended.status != 0):
                report = f"It ended with status {ended.status}, outside any test.\n{ended.output[-2000:]}"
                self.results.add(shard.program.name, "failed", report)
                break
        if names:
            self.results.add(f"{len(names)} tests of {shard.program.name} did not run", "failed", f"{names[0]}, ...")


def read_outcome(name: str, output: str, status: int) -> tuple[Outcome, str, float]:
    """The last verdict counts, since a test's ranks are copies of the program that print their own before it."""
    verdicts = [*re.finditer(rf"\[ +(OK|FAILED|SKIPPED) +\] {re.escape(name)}[ ,].*?\((\d+) ms\)", output)]
    if not verdicts:
        return "failed", f"{output}\nThe process ended in this test, with status {status}.", 0
    return OUTCOMES[verdicts[-1][1]], output[: verdicts[-1].start()], int(verdicts[-1][2]) / 1000
