"""usage: record.py CHECKOUT [BUILD]

Records a release's interface and saved files in tests/release/VERSION/, from a checkout of it whose targets `all` and
`record_modules` are built. The tests then hold every later commit to them.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from PIL import Image

HERE = Path(__file__).resolve().parent

# A run has no dropout, since the release does not promise which random numbers a layer draws.
TRAIN = {"steps": 4, "batch_size": 2, "learning_rate": 0.02, "warmup_steps": 1, "device": "cpu", "eval_batches": 4}
GPT2 = {"layers": 1, "positions": 8, "mlp_width": 4, "dropout": 0}
GPT2_ATTENTION = {"embed_dim": 4, "num_heads": 1, "dropout": 0}
RUNS: dict[str, dict[str, Any]] = {
    "bytes": {
        "model": GPT2 | {"vocab_size": 256, "attention": GPT2_ATTENTION},
        "data": {"path": "text.txt", "tokenizer": "bytes", "sequence_length": 8},
    },
    "bpe": {
        "model": GPT2 | {"vocab_size": 264, "attention": GPT2_ATTENTION},
        "data": {"path": "text.txt", "tokenizer": "bpe", "sequence_length": 8},
    },
    "rows": {
        "model": GPT2 | {"vocab_size": 256, "positions": 16, "attention": GPT2_ATTENTION},
        "data": {"path": "rows.jsonl", "tokenizer": "bytes", "sequence_length": 16, "held_out": 0.25},
    },
    "lora": {
        "model": {"pretrained": "llama", "lora": {"rank": 2}},
        "data": {"path": "text.txt", "sequence_length": 8},
    },
    "chat": {
        "model": {"pretrained": "llama", "lora": {"rank": 1, "targets": ["q_proj", "v_proj"]}},
        "data": {"path": "chats.jsonl", "sequence_length": 24, "held_out": 0.25},
    },
    "classification": {
        "task": "classification",
        "model": {"pretrained": "bert", "dropout": 0, "attention": {"dropout": 0}},
        "data": {"path": "labels.csv", "sequence_length": 8, "held_out": 0.25},
    },
    "autoencoder": {
        "task": "autoencoder",
        "model": {"halvings": 1, "code_channels": 2, "attention": {"channels": 4, "num_groups": 2}},
        "data": {"path": "images", "image_size": 8, "crop_size": 4, "held_out": 0.25},
    },
}
# Each shows a task's defaults, or values of which a key takes only a few.
CONFIGS = (
    "task: language_modelling",
    "model: {pretrained: bert}\ntask: classification",
    "task: autoencoder",
    "model: {family: llama, lora: {}}",
    "model: {pretrained: an/unfetched-model}\ndata: {builtin: python_source}\ntrain: {precision: float16}",
    "model: {sparse: {pattern: {type: bigbird}}}\ndata: {tokenizer: bpe}\ntrain: {precision: bfloat16, device: cuda}",
    "train: {precision: float32, device: 'cuda:1', freeze: [tokens], context_parallel: true}",
)
SCRIPTS_WITH_FLAGS = ("scripts/finetune",)


def output_of(*command: str | Path, folder: Path = HERE) -> str:
    return subprocess.check_output(command, cwd=folder, text=True, errors="replace")


def write_llama(folder: Path) -> None:
    """Its tokenizer puts <s> before a text, and its chat template ends each turn with <end>."""
    words = ["<unk>", "<s>", "</s>", "<end>", "user", "assistant", "Thread", "crosses", "thread", *"0123456,.é"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    tokenizer.add_special_tokens(words[:4])
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    config = transformers.LlamaConfig.from_dict(
        sizes | {"vocab_size": len(words), "max_position_embeddings": 32, "initializer_range": 0.5}
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    (folder / "chat_template.jinja").write_text(
        "{{ bos_token }}{% for turn in messages %}{{ turn.role }} {{ turn.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )


def write_examples(folder: Path) -> None:
    rows = [{"prompt": f"{n} crosses", "completion": f" {n % 5}" + "." * (n % 3)} for n in range(16)]
    turns = [{"user": f"Thread {n % 7} crosses", "assistant": f"thread {n % 5}" + " ." * (n % 3)} for n in range(16)]
    chats = [{"messages": [{"role": role, "content": text} for role, text in chat.items()]} for chat in turns]
    for name, lines in (("rows.jsonl", rows), ("chats.jsonl", chats)):
        (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))


def write_sources(folder: Path) -> None:
    (folder / "text.txt").write_text("".join(f"Thread {n % 7} crosses thread {n % 5}, é.\n" for n in range(12)))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "wool", "silk", "flax", "red", "old"]
    rows = [f"{' '.join(words[8 : 8 + n % 4])} {words[5 + n % 3]},{words[5 + n % 3]}".strip() for n in range(24)]
    (folder / "labels.csv").write_text("\n".join(["text,label", *rows, ""]))

    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    config = transformers.BertConfig.from_dict(
        sizes | {"vocab_size": len(words), "max_position_embeddings": 8, "initializer_range": 0.5}
    )
    transformers.BertModel(config).save_pretrained(folder / "bert")
    tokenizer = tokenizers.BertWordPieceTokenizer({word: number for number, word in enumerate(words)})
    tokenizer.save(str(folder / "bert/tokenizer.json"), pretty=False)

    (folder / "images").mkdir()
    for number in range(4):
        Image.fromarray(torch.randint(256, (8, 8, 3), dtype=torch.uint8).numpy()).save(folder / f"images/{number}.png")

    write_llama(folder / "llama")
    write_examples(folder)
    # Prepared data notes its source's time, which git does not keep. The tests give the sources this one again.
    for file in folder.iterdir():
        os.utime(file, (0, 0))


def record_run(program: Path, folder: Path, name: str, scratch: Path) -> list[dict[str, float]]:
    """Returns the steps that the release takes when it resumes the run. Every path in the run is relative."""
    config = scratch / f"{name}.yaml"
    config.write_text(json.dumps(RUNS[name] | {"train": TRAIN | {"output_dir": name}}))
    prepared = folder / "prepared" / name
    cached = output_of(program, config, "--prepare-only", folder=folder).strip().removeprefix("data.prepared=")
    shutil.copytree(cached, prepared, symlinks=True)
    if (link := prepared / "model").is_symlink():
        target = os.path.relpath(link.resolve(), prepared)
        link.unlink()
        link.symlink_to(target)
    output_of(program, config, f"data.prepared=prepared/{name}", folder=folder)
    for file in (prepared / "source.json", folder / name / "adapter/adapter_config.json"):
        if file.exists():
            file.write_text(file.read_text().replace(f"{folder}/", ""))

    copy = shutil.copytree(folder, scratch / name, symlinks=True)
    output_of(program, f"{name}/config.yaml", "train.resume=true", "train.steps=8", folder=copy)
    lines = map(json.loads, (copy / name / "metrics.jsonl").read_text().splitlines())
    return [{key: line[key] for key in ("step", "loss", "gradient_norm", "learning_rate")} for line in lines]


def describe_interface(checkout: Path, build: Path, runs: Path, scratch: Path) -> dict[str, Any]:
    torch.ops.load_library(build / "libheddle.so")
    schemas = [str(schema) for schema in torch._C._jit_get_all_schemas() if re.match("heddle::[^_]", schema.name)]
    configs = {}
    for text in CONFIGS:
        (scratch / "config.yaml").write_text(text)
        configs[text] = output_of(build / "heddle-finetune", scratch / "config.yaml", "--print-config", folder=runs)
    helps = {name: output_of(checkout / name, "--help") for name in SCRIPTS_WITH_FLAGS}
    return {
        "schemas": sorted(schemas),
        "configs": configs,
        "installed_configs": sorted(f"share/heddle/configs/{file.name}" for file in checkout.glob("configs/*.yaml")),
        "scripts": sorted(file.name for file in (checkout / "scripts").iterdir() if file.stat().st_mode & 0o100),
        "flags": {name: sorted(set(re.findall(r"--[a-z][a-z-]+", text))) for name, text in helps.items()},
    }


def main(checkout: Path, build: Path) -> None:
    version = re.findall(r"project\(heddle VERSION (\S+)", (checkout / "CMakeLists.txt").read_text())[0]
    folder = HERE / version
    runs = folder / "runs"
    runs.mkdir(parents=True)
    output_of(build / "tests/record_modules", HERE / "module_cases.yaml", folder / "modules")
    write_sources(runs)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
        resumed = {run: record_run(build / "heddle-finetune", runs, run, scratch) for run in RUNS}
        interface = describe_interface(checkout, build, runs, scratch)
    for file, contents in (("resumed.json", resumed), ("interface.json", interface)):
        (folder / file).write_text(json.dumps(contents, indent=1) + "\n")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    root = Path(sys.argv[1]).resolve()
    main(root, Path(sys.argv[2]).resolve() if len(sys.argv) == 3 else root / "build")
