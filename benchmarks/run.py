"""Measures Heddle beside its peers, and prints the Markdown tables of docs/performance.md. scripts/test builds it."""

import argparse
import os
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import delta_rule
import steps
import training_runs
from cases import CPU_CASES, GPU_CASES
from measure import FLEX, OURS, Result, measure

ROOT = Path(__file__).parents[1]
BUILD = Path(os.environ.get("HEDDLE_BUILD_DIR", ROOT / "build"))


def memory_cell(result: Result) -> str:
    return f"{result.mebibytes[OURS]:.0f} / {result.mebibytes[result.peer]:.0f}"


def gpu_table(options: argparse.Namespace) -> Iterator[str]:
    yield f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}\n"
    yield "| Case | Heddle, ms | LibTorch's fastest, ms | Speed-up | Flex's | Peak MiB, ours / theirs |"
    yield "|---|--:|--:|--:|--:|--:|"
    short = []
    for name, case in GPU_CASES.items():
        if options.only in name:
            torch.set_default_device("cuda")
            result = measure(case, options.repeats, not options.no_flex)
            times = result.milliseconds
            flex = f"{result.speed_up(FLEX):.2f}" if FLEX in times else ""
            yield (
                f"| {name} | {times[OURS]:#.3g} | {times[result.peer]:#.3g} ({result.peer}) "
                f"| {result.speed_up(OURS):.2f} | {flex} | {memory_cell(result)} |"
            )
            if result.speed_up(OURS) < case.goal:
                short.append(f"Short of its goal of {case.goal:.2f} on an H100: {name}")
    print(*short, sep="\n", file=sys.stderr)


def cpu_table(options: argparse.Namespace) -> Iterator[str]:
    yield f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}\n"
    yield "| Case | Heddle, ms | SDPA, ms | Speed-up | Peak MiB, ours / theirs |\n|---|--:|--:|--:|--:|"
    for name, case in CPU_CASES.items():
        if options.only in name:
            torch.set_default_device("cpu")
            result = measure(case, options.repeats, not options.no_flex)
            ours, theirs = result.milliseconds[OURS], result.milliseconds[result.peer]
            yield f"| {name} | {ours:.1f} | {theirs:.1f} | {result.speed_up(OURS):.2f} | {memory_cell(result)} |"


def printed_by(program: str, _options: argparse.Namespace) -> Iterator[str]:
    yield subprocess.check_output([BUILD / "benchmarks" / program], text=True).rstrip()


def steps_table(options: argparse.Namespace) -> Iterator[str]:
    return steps.table(BUILD, options.only, options.peers)


def trainer_table(_options: argparse.Namespace) -> Iterator[str]:
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    yield subprocess.check_output([sys.executable, ROOT / "benchmarks/trainer.py"], env=environment, text=True).rstrip()


def training_table(options: argparse.Namespace) -> Iterator[str]:
    yield training_runs.HEADER
    yield from (training_runs.table_row(run, options.set) for run in training_runs.RUNS if options.only in run)


TABLES: dict[str, Callable[[argparse.Namespace], Iterator[str]]] = {
    "steps": steps_table,
    "float8": lambda options: steps.float8_table(BUILD, options.only),
    "memory": lambda options: steps.memory_table(BUILD, options.only),
    "trainer": trainer_table,
    "generation": partial(printed_by, "generation"),
    "bandwidth": partial(printed_by, "bandwidth"),
    "diffusion": partial(printed_by, "diffusion"),
    "ranks": partial(printed_by, "ranks"),
    "gpu": gpu_table,
    "delta": lambda options: delta_rule.table(options.only, options.repeats),
    "cxx": partial(printed_by, "wall_time"),
    "cpu": cpu_table,
    "training": training_table,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; by default, all that suit the machine")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the rows whose names hold this")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--no-flex", action="store_true", help="leave out FlexAttention, which compiles for a while")
    parser.add_argument("--peers", nargs="*", choices=steps.PEERS, default=steps.PEERS, help="in the steps table")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for each training run")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the GPU table there, with matplotlib")
    options = parser.parse_args()
    tables = options.tables or ([*TABLES] if torch.cuda.is_available() else ["cxx", "cpu"])
    if unknown := set(tables) - TABLES.keys():
        parser.error(f"there is no table '{unknown.pop()}'; there are {', '.join(TABLES)}")
    if (on_gpu := set(tables) - {"cxx", "cpu", "training"}) and not torch.cuda.is_available():
        parser.error(f"the {on_gpu.pop()} table needs a GPU")
    if options.chart and "gpu" not in tables:
        parser.error("--chart needs the gpu table")
    if not (BUILD / "libheddle.so").exists():
        parser.error(f"there is no {BUILD / 'libheddle.so'}; run scripts/test first")
    warnings.simplefilter("ignore")  # each kernel that refuses a case says why
    torch.ops.load_library(BUILD / "libheddle.so")
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    for table in tables:
        lines = []
        for line in TABLES[table](options):
            print(line, flush=True)
            lines.append(line)
        print()
        if table == "gpu" and options.chart:
            import chart

            chart.draw("\n".join(lines), options.chart)


if __name__ == "__main__":
    main()
