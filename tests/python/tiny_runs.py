"""Configs, data and pretrained models for runs that take a moment."""

import json
import os
import subprocess
import sys

import tokenizers
import torch
import transformers as hf

from conftest import ROOT

CONFIGS = ROOT / "configs"
BRIEF = ("train.steps=2", "train.warmup_steps=0", "train.batch_size=2", "train.eval_batches=2", "train.device=cpu")
ON_TEXT = ("data.path=text.txt", "data.sequence_length=16", *BRIEF)
# A language model from scratch, and one that takes every setting from `model.pretrained`.
BYTES = (CONFIGS / "bytes.yaml", "model.layers=1", "model.attention.embed_dim=16", *ON_TEXT)
BPE = (*BYTES, "data.tokenizer=bpe", "model.vocab_size=280")
PRETRAINED = (CONFIGS / "distilgpt2.yaml", "model.attention=null", *ON_TEXT)
CLASSIFIER = (CONFIGS / "minilm.yaml", "model.attention=null", "model.pretrained=bert", "data.path=rows.csv", *BRIEF)

TEXT = "".join(f"Thread {number % 7} crosses thread {number % 5}.\n" for number in range(60))
OTHER_TEXT = "".join(f"Shuttles fly, {number % 3} by {number % 11}!\n" for number in range(90))
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "wool", "silk", "flax", "red", "Red"]


def write_rows(file, labels, count=24):
    rows = (f"{'Red ' * (n % 3)}{WORDS[5 + n % 3]},{labels[n % len(labels)]}\n" for n in range(count))
    file.write_text("text,label\n" + "".join(rows))


def write_bert(folder, kind=hf.BertModel, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    kind(kind.config_class(vocab_size=len(WORDS), **sizes, **settings)).save_pretrained(folder)
    tokenizer = tokenizers.BertWordPieceTokenizer({word: number for number, word in enumerate(WORDS)})
    tokenizer.save(str(folder / "tokenizer.json"))


def write_gpt2(folder, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 280, "n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **settings)).save_pretrained(folder)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], vocab_size=280, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def losses_of(run, file="held_out.jsonl"):
    return [line["loss"] for line in lines_of(run / file)]


def config_of(run):
    return json.loads((run / "model/config.json").read_text())


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def peak_memory(*command, cwd=None, env=os.environ):
    """Returns a command's peak resident bytes. It starts from a small process, since a child counts its parent's."""
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return 1024 * int(subprocess.check_output([sys.executable, "-S", "-c", measure, *command], cwd=cwd, env=env))
