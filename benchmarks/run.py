"""Times forward plus backward beside the fastest of LibTorch's kernels, and prints a Markdown table."""

import argparse
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from cases import CASES, Case, Contest, Function

Step = Callable[[], list[Tensor]]
MAX_ERROR = 0.02  # relative to the norm of the float32 result; bfloat16 has 8 bits
MAX_QUANTIZED_ERROR = 0.045  # a cosine of 0.999


def train(function: Function, inputs: list[Tensor], incoming: Tensor | None, dropout: float) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    output = function(*leaves, dropout=dropout)
    return [output.detach(), *(() if incoming is None else torch.autograd.grad(output, leaves, incoming))]


def check(contest: Contest, incoming: Tensor, max_error: float) -> None:
    formula = contest.check or [*contest.peers.values()][-1]
    exact = train(formula, [x.float() for x in contest.inputs], incoming.float(), 0.0)
    for ours, expected in zip(train(contest.ours, contest.inputs, incoming, 0.0), exact, strict=True):
        error = torch.dist(ours.float(), expected) / expected.norm()
        if not error < max_error:
            raise SystemExit(f"a result is wrong by {error:.1e}")


def milliseconds(step: Step) -> float:
    """The GPU's time, from a cold cache. A delay ahead of the step lets the host queue all of it first."""
    torch.zeros(1 << 26)
    torch.cuda._sleep(10**7)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    marks[0].record()
    step()
    marks[1].record()
    marks[1].synchronize()
    return float(marks[0].elapsed_time(marks[1]))


def mebibytes(step: Step) -> float | None:
    """The peak above the inputs, or None for a kernel that refuses the case."""
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    try:
        step()
    except RuntimeError:
        return None
    return (torch.cuda.max_memory_allocated() - held) / 2**20


def table_row(name: str, case: Case, repeats: int) -> str:
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(case.deterministic)
    contest = case.build()
    incoming = torch.randn_like(contest.ours(*contest.inputs, dropout=0.0))
    check(contest, incoming, MAX_QUANTIZED_ERROR if case.quantized else MAX_ERROR)
    timed = None if case.quantized else incoming
    functions = {"Heddle": contest.ours} | contest.peers
    steps = {who: partial(train, function, contest.inputs, timed, case.dropout) for who, function in functions.items()}
    memory = {who: peak for who, step in steps.items() if (peak := mebibytes(step)) is not None}
    rounds = [{who: milliseconds(steps[who]) for who in memory} for _ in range(repeats)]
    times = {who: statistics.median(sample[who] for sample in rounds) for who in memory}
    ours = times.pop("Heddle")
    peer = min(times, key=times.__getitem__)
    return (
        f"| {name} | {ours:.2f} | {times[peer]:.2f} ({peer}) | {times[peer] / ours:.2f} | {case.goal:.2f} "
        f"| {memory['Heddle']:.0f} / {memory[peer]:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="?", default="", help="run only the cases whose names hold this text")
    parser.add_argument("--library", type=Path, default=Path(__file__).parents[1] / "build/libheddle.so")
    parser.add_argument("--repeats", type=int, default=20)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")
    warnings.simplefilter("ignore")  # each kernel that refuses a case says why
    torch.ops.load_library(arguments.library)
    torch.set_default_device("cuda")
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}\n")
    print("| Case | Heddle, ms | LibTorch's fastest, ms | Speed-up | Goal | Peak MiB, ours / theirs |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, case in CASES.items():
        if arguments.words in name:
            print(table_row(name, case, arguments.repeats), flush=True)


if __name__ == "__main__":
    main()
