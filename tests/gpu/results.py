"""Judges each test's outcome, and reports. A skip is a failure, unless its reason is one of a few."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

Outcome = Literal["passed", "failed", "skipped"]

SHOWN_FAILURES = 40
SHOWN_CHARACTERS = 3000


@dataclass
class Results:
    has_hopper: bool
    seconds: dict[str, float] = field(default_factory=dict)
    passed: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    def excuse_for(self, reason: str) -> str | None:
        excuses = {
            "does not apply": "the case does not apply to the backend or the model",
            "could not import 'diffusers'": "diffusers, their reference, is not installed",
        }
        if not self.has_hopper:
            excuses["no Hopper GPU"] = "they are Hopper's, and this GPU is another"
        return next((excuse for words, excuse in excuses.items() if words in reason), None)

    def add(self, name: str, outcome: Outcome, output: str, seconds: float = 0) -> None:
        self.seconds[name] = seconds
        if outcome == "passed":
            self.passed.append(name)
        elif outcome == "skipped" and (excuse := self.excuse_for(output)):
            self.left_out.append(excuse)
        else:
            self.failed.append(name if outcome == "failed" else f"{name} would skip")
            print(f"\nFAILED {self.failed[-1]}\n{shortened(output.strip())}\n")

    def summarize(self, seconds: float) -> bool:
        """Returns whether the run has passed."""
        print("\nThe slowest tests:")
        for name, taken in sorted(self.seconds.items(), key=lambda item: -item[1])[:12]:
            print(f"{taken:7.1f} s  {name}")
        for excuse, count in Counter(self.left_out).items():
            print(f"Left out: {count}, since {excuse}.")
        for name in sorted(self.failed)[:SHOWN_FAILURES]:
            print(f"FAILED {name}")
        if not self.passed and not self.failed:
            print("FAILED, since no test ran.")
        print(
            f"{len(self.passed)} passed, {len(self.failed)} failed, {len(self.left_out)} left out, in {seconds:.0f} s"
        )
        return bool(self.passed) and not self.failed


def lacked_memory(output: str) -> bool:
    """Whether a failure's output has the message of CUDA, of cuBLAS or of a run's plan for a full GPU."""
    return re.search("out of memory|ALLOC_FAILED|GiB free|MiB free", output) is not None


def shortened(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
