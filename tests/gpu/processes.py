"""Starts test processes, and ends those that hang, so that a run always comes to its report."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Ended:
    output: str
    status: int
    seconds: float


@dataclass
class Processes:
    folder: Path
    environment: dict[str, str]
    patience: float
    deadline: float

    def stop(self) -> None:
        self.deadline = 0

    def is_stopped(self) -> bool:
        return time.monotonic() > self.deadline

    def run(self, command: Sequence[str | Path], **variables: str) -> Ended:
        start = time.monotonic()
        with tempfile.TemporaryFile("a+", errors="replace") as log:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=self.environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # The ranks that a test starts then end with it.
            )
            verdict = ""
            while not verdict and not has_ended(process, 0.5):
                if self.is_stopped():
                    verdict = "\nIt was ended, since the run was stopped or out of time.\n"
                elif time.time() - os.fstat(log.fileno()).st_mtime > self.patience:
                    verdict = f"\nIt was ended, since it had been silent for {self.patience:g} s.\n"
            if verdict:
                process.send_signal(signal.SIGINT)  # pytest then writes the results that it has.
                has_ended(process, 10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            status = process.wait()
            log.seek(0)
            return Ended(log.read() + verdict, status, time.monotonic() - start)


def has_ended(process: subprocess.Popen[bytes], seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None
