"""A short run that tunes a tiny decoder on rows of examples, and the means to score what it saves."""

import json

import peft
import pytest
import torch
import transformers as hf
from torch.nn import functional

from tiny_runs import losses_of, write_gpt2
from tiny_tokenizers import write_json_lines

ROWS = [
    {"prompt": f"Thread {n % 7} crosses" + " and crosses" * (n % 3), "completion": f" thread {n % 5}."}
    for n in range(40)
]
TUNING = ("run.yaml", "train.output_dir=run")


def write_run(folder, model, **train):
    write_json_lines(folder / "rows.jsonl", ROWS)
    write_json_lines(folder / "eval.jsonl", ROWS[:9])
    data = {"path": "rows.jsonl", "eval_path": "eval.jsonl", "sequence_length": 48}
    train = {"steps": 4, "batch_size": 2, "learning_rate": 0.01, "device": "cpu"} | train
    (folder / "run.yaml").write_text(json.dumps({"model": model, "data": data, "train": train}))


def write_decoder(folder, family, **settings):
    write_gpt2(folder, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    if family != "gpt2":
        sizes = {"vocab_size": 280, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "eos_token_id": 0}
        config = hf.AutoConfig.for_model(family, **sizes, **heads, **settings)
        hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def tokens_and_labels_in(prepared):
    """Each example's tokens, and its labels with -100 where a token does not count."""
    files = {"tokens.bin": torch.int32, "counted.bin": torch.uint8, "lengths.bin": torch.int32}
    tokens, counted, lengths = (
        torch.frombuffer(bytearray((prepared / f).read_bytes()), dtype=t) for f, t in files.items()
    )
    labels = tokens.long().masked_fill(counted == 0, -100)
    return list(zip(tokens.long().split(lengths.tolist()), labels.split(lengths.tolist()), strict=True))


def mean_loss(model, examples):
    """The examples are padded on the right, so no causal model feels the padding."""
    tokens = torch.nn.utils.rnn.pad_sequence([one for one, _ in examples], batch_first=True)
    labels = torch.nn.utils.rnn.pad_sequence([one for _, one in examples], batch_first=True, padding_value=-100)
    return functional.cross_entropy(model(tokens).logits[:, :-1].transpose(1, 2), labels[:, 1:])


def prepared_by(program, tmp_path, *arguments):
    return tmp_path / program(*arguments, "--prepare-only").splitlines()[-1].partition("=")[2]


def exports_of(run, base, kind=hf.AutoModelForCausalLM):
    def load(folder):
        return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")

    return load(run / "model"), peft.PeftModel.from_pretrained(load(base), run / "adapter")


def assert_gives_last_loss(program, tmp_path, *models):
    examples = tokens_and_labels_in(prepared_by(program, tmp_path, "run.yaml") / "eval")
    for model in models:
        assert mean_loss(model.eval(), examples).item() == pytest.approx(losses_of(tmp_path / "run")[-1], abs=1e-4)


def assert_heddle_goes_on(program, tmp_path):
    program("run.yaml", "model={pretrained: run}", "train.steps=0", "train.output_dir=next")
    assert losses_of(tmp_path / "next")[0] == pytest.approx(losses_of(tmp_path / "run")[-1], abs=1e-5)
