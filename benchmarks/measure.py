"""Checks a case's results, and then takes each contestant's time and memory."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from cases import Case
from contests import Contest, Function

Step = Callable[[], list[Tensor]]
OURS = "Heddle"
FLEX = "FlexAttention"
MAX_ERROR = 0.02  # relative to the norm of the float32 result; bfloat16 has 8 bits
MAX_QUANTIZED_ERROR = 0.045  # a cosine of 0.999


@dataclass
class Result:
    milliseconds: dict[str, float]
    mebibytes: dict[str, float]

    @property
    def peer(self) -> str:
        """The fastest that a LibTorch program can call."""
        return min(self.milliseconds.keys() - {OURS, FLEX}, key=self.milliseconds.__getitem__)

    def speed_up(self, who: str) -> float:
        return self.milliseconds[self.peer] / self.milliseconds[who]


def train(function: Function, inputs: list[Tensor], incoming: Tensor | None, dropout: float) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    output = function(*leaves, dropout=dropout)
    return [
        output.detach(),
        *(() if incoming is None else torch.autograd.grad(output, leaves, incoming, allow_unused=True)),
    ]


def check(contest: Contest, incoming: Tensor, max_error: float) -> None:
    formula = contest.check or [*contest.peers.values()][-1]
    exact = train(formula, [x.float() for x in contest.inputs], incoming.float(), 0.0)
    for ours, expected in zip(train(contest.ours, contest.inputs, incoming, 0.0), exact, strict=True):
        error = torch.dist(ours.float(), expected) / expected.norm()
        if not error < max_error:
            raise SystemExit(f"a result is wrong by {error:.1e}")


def gpu_milliseconds(step: Step) -> float:
    """From a cold cache. A delay ahead of the step lets the host queue all of it first."""
    torch.zeros(1 << 26)
    torch.cuda._sleep(10**7)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    marks[0].record()
    step()
    marks[1].record()
    marks[1].synchronize()
    return float(marks[0].elapsed_time(marks[1]))


def cpu_milliseconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return 1e3 * (time.perf_counter() - start)


def gpu_bytes(step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - held


def cpu_bytes(step: Step) -> int:
    """How far the process's resident memory rises."""

    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    held = peak()
    results = step()
    risen = peak() - held
    del results
    return risen


def runs(step: Step) -> bool:
    try:
        step()
    except RuntimeError:  # a kernel that refuses the case
        return False
    return True


def measure(case: Case, repeats: int, with_flex: bool) -> Result:
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(case.deterministic)
    contest = case.build()
    incoming = torch.randn_like(contest.ours(*contest.inputs, dropout=0.0))
    check(contest, incoming, MAX_QUANTIZED_ERROR if case.quantized else MAX_ERROR)

    def step_of(function: Function) -> Step:
        return partial(train, function, contest.inputs, None if case.forward_only else incoming, case.dropout)

    steps = {OURS: step_of(contest.ours)}
    steps |= {who: step for who, function in contest.peers.items() if runs(step := step_of(function))}
    if contest.flex and with_flex:
        steps[FLEX] = step_of(contest.flex)
        check(replace(contest, ours=contest.flex), incoming, MAX_ERROR)  # which also compiles it
    milliseconds, peak_bytes = (gpu_milliseconds, gpu_bytes) if incoming.is_cuda else (cpu_milliseconds, cpu_bytes)
    memory = {who: peak_bytes(step) / 2**20 for who, step in steps.items()}
    rounds = [{who: milliseconds(step) for who, step in steps.items()} for _ in range(repeats)]
    return Result({who: statistics.median(times[who] for times in rounds) for who in steps}, memory)
