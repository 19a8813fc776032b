"""Runs shipped configs to their ends, and reports their sustained speed and their scores."""

import json
import statistics
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
RUNS = [
    "configs/gpt2_124m.yaml",
    "configs/gpt2_124m.yaml model.attention.backend=sdpa",
    "configs/llama_135m.yaml",
    "configs/float8.yaml",
    "configs/float8.yaml train.precision=bfloat16",
    "configs/long_context.yaml",
    "configs/long_context.yaml model.sparse=null",
    "configs/minilm.yaml",
    "configs/minilm.yaml model.attention.backend=sdpa",
    "configs/autoencoder_512.yaml",
]
HEADER = "| Command, after `scripts/finetune` | Speed | Held out, before → after |\n|---|--:|---|"


def records(file: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def table_row(run: str, settings: list[str]) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "run"
        command = ["scripts/finetune", *run.split(), *settings, f"train.output_dir={folder}"]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
        if done.returncode != 0:
            raise SystemExit(f"{run} failed:\n{done.stderr}")
        steps = records(folder / "metrics.jsonl")
        before, *_, after = records(folder / "held_out.jsonl")
    [rate] = (key for key in steps[0] if key.endswith("_per_second"))
    speed = statistics.median(step[rate] for step in steps[len(steps) // 2 :])
    score = next(key for key in ("accuracy", "psnr", "loss") if key in after)
    return f"| `{run}` | {speed:,.0f} {rate.split('_')[0]}/s | {score} {before[score]:.4g} → {after[score]:.4g} |"
