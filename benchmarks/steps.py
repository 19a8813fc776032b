"""Times whole training steps of Heddle and of `transformers`, from the same config.json, each in a process of its own.

Weights are fresh. Products are in bfloat16, and master weights and AdamW's state in float32. Gradients are clipped.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

PEERS = ("eager", "compiled")


@dataclass
class Model:
    config: dict[str, Any]
    batch_size: int
    length: int
    lora_rank: int = 0
    timed_steps: int = 20

    @property
    def untimed_steps(self) -> int:
        return max(2, self.timed_steps // 2)


def llama(family: str, sizes: tuple[int, int, int, int, int, int, int]) -> dict[str, Any]:
    keys = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim vocab_size"
    shared = {"model_type": family, "max_position_embeddings": 8192, "tie_word_embeddings": True}
    return shared | dict(zip(keys.split(), sizes, strict=True))


LLAMA_1B = Model(llama("llama", (16, 2048, 8192, 32, 8, 64, 128256)), 4, 4096)
MODELS = {
    "GPT-2 124M": Model({"model_type": "gpt2", "attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}, 16, 1024),
    "SmolLM2 135M": Model(llama("llama", (30, 576, 1536, 9, 3, 64, 49152)), 8, 2048),
    "Qwen3 0.6B": Model(llama("qwen3", (28, 1024, 3072, 16, 8, 128, 151936)), 4, 4096),
    "Llama 1B": LLAMA_1B,
    "Llama 1B, LoRA": replace(LLAMA_1B, lora_rank=16),
}
QWEN3_5 = llama("qwen3_5_text", (24, 1024, 3584, 8, 2, 256, 248320)) | {"linear_num_value_heads": 16}
LLAMA_8B = llama("llama", (32, 4096, 14336, 32, 8, 128, 128256)) | {"tie_word_embeddings": False}
LLAMA_8B_LORA = Model(LLAMA_8B | {"max_position_embeddings": 131072}, 1, 8192, lora_rank=16, timed_steps=8)
FLOAT8_MODELS = MODELS | {"Qwen3.5 0.8B": Model(QWEN3_5, 4, 4096), "Llama 8B, LoRA": LLAMA_8B_LORA}
LIMITED_RUNS = [
    (LLAMA_8B_LORA, "train.memory_gib=22"),
    (LLAMA_8B_LORA, "train.memory_gib=9 model.quantize=nf4"),
    (replace(LLAMA_8B_LORA, length=81920, timed_steps=1), "train.memory_gib=22 model.quantize=nf4"),
]


def speed_of_transformers(model: Model, is_compiled: bool) -> float:
    """It gets a padded vocabulary, SDPA and the fused AdamW. When compiled, so are each block and the loss."""
    import peft
    import transformers

    config = transformers.AutoConfig.for_model(**model.config, use_cache=False)
    config.vocab_size += -config.vocab_size % 64
    with torch.device("cuda"):
        net = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16 if model.lora_rank else torch.float32
        )
        if model.lora_rank:
            peft.get_peft_model(net, peft.LoraConfig(r=model.lora_rank, target_modules="all-linear"))
    net.train()

    def plain_loss(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(net.lm_head(hidden.flatten(0, 1)).float(), targets.flatten())

    loss_of = torch.compile(plain_loss, dynamic=False, disable=not is_compiled)
    for block in net.modules():
        if is_compiled and isinstance(block, transformers.GradientCheckpointingLayer):
            block.compile(dynamic=False)
    trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)

    def seconds_for(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            text = torch.randint(256, (model.batch_size, model.length + 1), device="cuda")
            with torch.autocast("cuda", torch.bfloat16):
                loss = loss_of(net.base_model(text[:, :-1]).last_hidden_state, text[:, 1:])
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            torch.nn.utils.clip_grad_norm_(trained, 1)
            optimizer.step()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    seconds_for(model.untimed_steps)
    return model.timed_steps * model.batch_size * model.length / seconds_for(model.timed_steps)


def run_and_watch(command: list[str], is_done: Callable[[], bool] = lambda: False) -> tuple[str, float]:
    """Returns what a command prints until it ends or `is_done`, and the most GiB that it adds to the GPU's memory."""
    idle = least = torch.cuda.mem_get_info()[0]
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        with subprocess.Popen(command, stdout=output) as process:
            while process.poll() is None and not is_done():
                least = min(least, torch.cuda.mem_get_info()[0])
                time.sleep(0.02)
            if process.returncode:
                raise SystemExit(f"{' '.join(command)} failed")
            process.kill()
        output.seek(0)
        return output.read(), (idle - least) / 2**30


def measure_heddle(model: Model, build: Path, *keys: str) -> tuple[float, float]:
    """The run is stopped after its last step, since saving a large model takes longer than the steps do."""
    with tempfile.TemporaryDirectory() as scratch:
        config, run = Path(scratch, "config.json"), Path(scratch, "run")
        config.write_text(json.dumps(model.config))
        untimed = model.untimed_steps
        train = {"steps": untimed + model.timed_steps, "batch_size": model.batch_size, "log_every": untimed}
        settings = {
            "model": {"config": str(config), "lora": {"rank": model.lora_rank} if model.lora_rank else None},
            "data": {"builtin": "python_source", "tokenizer": "bytes", "sequence_length": model.length},
            "train": train | {"eval_batches": 1, "precision": "bfloat16", "output_dir": str(run)},
        }
        Path(scratch, "run.yaml").write_text(json.dumps(settings))
        log = run / "metrics.jsonl"
        command = [str(build / "heddle-finetune"), f"{scratch}/run.yaml", *keys]
        _, memory = run_and_watch(command, lambda: log.exists() and log.read_text().count("\n") == train["steps"])
        steps = [json.loads(line) for line in log.read_text().splitlines()]
    return statistics.harmonic_mean(step["tokens_per_second"] for step in steps[untimed:]), memory


def cell(speed: float, memory: float) -> str:
    return f"{speed / 1000:.1f}k in {memory:.1f} GiB" if speed else "out of memory"


def memory_table(build: Path, only: str) -> Iterator[str]:
    yield "| Tokens | Keys | Tokens a second, and memory |\n|--:|---|--:|"
    for model, keys in LIMITED_RUNS:
        if only in keys:
            yield f"| {model.length:,} | `{keys}` | {cell(*measure_heddle(model, build, *keys.split()))} |"


def float8_table(build: Path, only: str) -> Iterator[str]:
    yield "| Model | Tokens a step | bfloat16 | FP8 | Speed-up |\n|---|--:|--:|--:|--:|"
    for name, model in FLOAT8_MODELS.items():
        if only in name:
            bfloat16, float8 = measure_heddle(model, build), measure_heddle(model, build, "train.precision=float8")
            sizes = f"{model.batch_size} x {model.length}"
            yield f"| {name} | {sizes} | {cell(*bfloat16)} | {cell(*float8)} | {float8[0] / bfloat16[0]:.2f} |"


def table(build: Path, only: str, peers: list[str]) -> Iterator[str]:
    yield "| Model | Tokens a step | Heddle |" + "".join(f" `transformers`, {peer} |" for peer in peers)
    yield "|---|--:|--:|" + "--:|" * len(peers)
    for name, model in MODELS.items():
        if only not in name:
            continue
        results = [measure_heddle(model, build)]
        for peer in peers:
            printed, memory = run_and_watch([sys.executable, __file__, name, peer])
            results.append((float(printed.split()[-1]), memory))
        cells = (cell(*result) for result in results)
        yield f"| {name} | {model.batch_size} x {model.length} | {' | '.join(cells)} |"


if __name__ == "__main__":
    try:
        print(speed_of_transformers(MODELS[sys.argv[1]], is_compiled=sys.argv[2] == "compiled"))
    except torch.OutOfMemoryError:
        print(0)
