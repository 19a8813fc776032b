"""Times the `Trainer` of `transformers` on Qwen3 0.6B, with and without `heddle.accelerate`, and compares the losses.

Weights are fresh, and both runs start from the same. Products are in bfloat16. Weights that train are in float32.
"""

import gc
import tempfile
import time
from typing import Any, NamedTuple

import peft
import torch
import transformers

import heddle
from steps import MODELS

BATCH_SIZE, LENGTH = 4, 2048
UNTIMED_STEPS, TIMED_STEPS = 5, 15


class Run(NamedTuple):
    tokens_per_second: float
    gibibytes: float
    losses: torch.Tensor

    def __str__(self) -> str:
        return f"{self.tokens_per_second / 1000:.1f}k in {self.gibibytes:.1f} GiB"


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_step_end(self, *_arguments: Any, **_keywords: Any) -> None:
        torch.cuda.synchronize()
        self.step_ends.append(time.perf_counter())


def train(has_lora: bool, is_accelerated: bool) -> Run:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**MODELS["Qwen3 0.6B"].config)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16 if has_lora else torch.float32
        )
        if has_lora:
            model = peft.get_peft_model(
                model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
            )
    if is_accelerated:
        heddle.accelerate(model)

    steps, clock = UNTIMED_STEPS + TIMED_STEPS, Clock()
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(256, (steps * BATCH_SIZE, LENGTH))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=BATCH_SIZE,
            learning_rate=1e-4,
            bf16=True,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    seconds = clock.step_ends[-1] - clock.step_ends[UNTIMED_STEPS - 1]
    losses = torch.tensor([step["loss"] for step in trainer.state.log_history[:steps]])
    return Run(TIMED_STEPS * BATCH_SIZE * LENGTH / seconds, torch.cuda.max_memory_reserved() / 2**30, losses)


def main() -> None:
    print("| Qwen3 0.6B | `Trainer` | With `heddle.accelerate` | Speed-up | Memory | Losses differ by at most |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, has_lora in (("all weights", False), ("LoRA", True)):
        theirs, ours = train(has_lora, is_accelerated=False), train(has_lora, is_accelerated=True)
        speed_up, memory = ours.tokens_per_second / theirs.tokens_per_second, ours.gibibytes / theirs.gibibytes
        difference = (ours.losses / theirs.losses - 1).abs().max()
        print(f"| {name} | {theirs} | {ours} | {speed_up:.2f} | {memory:.0%} | {difference:.3%} |", flush=True)


if __name__ == "__main__":
    main()
