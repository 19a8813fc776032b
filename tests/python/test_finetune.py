"""scripts/finetune, as a user runs it. Nothing here needs the network."""

import random

import pytest
import tokenizers
import torch
import transformers as hf

from conftest import ROOT
from tiny_runs import lines_of

BYTES = ROOT / "configs/bytes.yaml"
BRIEF = (
    "train.steps=30",
    "train.warmup_steps=2",
    "train.batch_size=8",
    "train.eval_batches=50",
    "data.sequence_length=32",
)


def test_a_sparse_run_learns_and_equals_the_dense_one_when_it_keeps_every_block(finetune, tmp_path, device):
    def run(name, sparse, *more):
        options = (f"model.sparse={sparse}", f"train.device={device}", f"train.output_dir={name}")
        finetune(BYTES, *BRIEF, "data.sequence_length=96", *options, *more)
        return [line[key] for line in lines_of(tmp_path / name / "metrics.jsonl") for key in ("loss", "gradient_norm")]

    # The weights stay as they are. Adam's first steps go by a gradient's sign, and so magnify rounding.
    still = ("train.steps=3", "train.learning_rate=0", "train.eval_batches=1")
    dense = pytest.approx(run("dense", "null", *still), rel=1e-4 if device == "cpu" else 2e-3)
    assert run("all", "{pattern: {type: dense}}", *still) == dense
    assert run("some", "{pattern: {type: sliding_window}}", *still) != dense
    run("few", "{pattern: {type: sliding_window}}")
    before, after = (line["loss"] for line in lines_of(tmp_path / "few/held_out.jsonl"))
    assert after < 0.7 * before


def test_a_run_on_a_users_text_learns_and_saves_what_transformers_loads(finetune, tmp_path, device):
    text = "".join(f"Thread {number % 7} crosses thread {number % 5}.\n" for number in range(300))
    (tmp_path / "mon récit.txt").write_text(text)
    output = finetune(
        BYTES, *BRIEF, "data.path=mon récit.txt", f"train.device={device}", "train.output_dir=run é"
    ).stdout
    run = tmp_path / "run é"
    assert all(words in output for words in ("tokens/s", "left", "Sample"))
    assert [line["step"] for line in lines_of(run / "metrics.jsonl")] == list(range(1, 31))
    assert (run / "loss.svg").read_text().startswith("<svg")
    before, after = (line["loss"] for line in lines_of(run / "held_out.jsonl"))
    assert after < before / 2

    windows = torch.tensor([*text.encode()]).unfold(0, 33, 32)
    held_out = windows[-(len(windows) // 10) :]
    theirs = hf.AutoModelForCausalLM.from_pretrained(run / "model").eval()(held_out, labels=held_out).loss.item()
    assert theirs == pytest.approx(after, rel=1e-4 if device == "cpu" else 2e-2)


def test_a_saved_config_repeats_its_run_and_overwrites_nothing(finetune, tmp_path):
    finetune(
        BYTES, *BRIEF, "train.steps=3", "train.device=cpu", "model.attention.dropout=0.1", "train.output_dir=first"
    )
    assert "already holds a run" in finetune("first/config.yaml", status=1).stderr
    finetune("first/config.yaml", "train.output_dir=second")
    assert lines_of(tmp_path / "first/held_out.jsonl") == lines_of(tmp_path / "second/held_out.jsonl")


def test_without_the_hub_the_default_run_says_so_and_trains_on_bytes(finetune, tmp_path):
    assert "distilgpt2 cannot be downloaded" in finetune(*BRIEF, "train.steps=1").stderr
    assert (tmp_path / "runs/bytes-1/model/model.safetensors").exists()


def test_a_classifier_learns_from_a_csv_file(finetune, tmp_path, device):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "wool", "silk", "red", "blue", "old"]
    tokenizer = tokenizers.BertWordPieceTokenizer({word: number for number, word in enumerate(words)})
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    hf.BertModel(hf.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(tmp_path / "bert")
    tokenizer.save(str(tmp_path / "bert/tokenizer.json"))
    choose = random.Random(0)
    rows = [f"{' '.join(choose.choices(words[7:], k=n % 5))} {words[5 + n % 2]},{n % 2}\n" for n in range(200)]
    (tmp_path / "data.csv").write_text("text,label\n" + "".join(rows))

    settings = ("model.pretrained=bert", "data.path=data.csv", "train.learning_rate=5e-3", f"train.device={device}")
    finetune(ROOT / "configs/minilm.yaml", *settings, "train.steps=100")
    after = lines_of(tmp_path / "runs/minilm-1/held_out.jsonl")[-1]
    assert after["majority_rate"] < 0.7 < 0.95 < after["accuracy"]
    assert lines_of(tmp_path / "runs/minilm-1/metrics.jsonl")[-1]["accuracy"] > 0.9
    model = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "runs/minilm-1/model").eval()
    for text, label in (("red wool", "0"), ("red silk", "1")):
        assert model.config.id2label[model(torch.tensor([tokenizer.encode(text).ids])).logits.argmax().item()] == label


@pytest.mark.parametrize("config", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_a_printed_config_reads_back_as_itself(finetune, tmp_path, config):
    printed = finetune(config, "train.steps=1e3", "--print-config").stdout
    assert "steps: 1000\n" in printed
    (tmp_path / "printed.yaml").write_text(printed)
    assert finetune("printed.yaml", "--print-config").stdout == printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.yaml"], "there is no config file 'absent.yaml'"),
        ([BYTES, "train.step=5"], "train.step: unknown key; did you mean 'steps'?"),
        ([BYTES, "data.path=absent.txt"], "cannot read absent.txt"),
        ([BYTES, "data.sequence_length=500"], "the model has 128 positions"),
        ([BYTES, "train.device=cuda:99"], "but LibTorch sees"),
        ([BYTES, *BRIEF, "train.learning_rate=1e30"], "stopped being finite"),
    ],
)
def test_a_bad_run_names_its_cause(finetune, arguments, message):
    assert message in finetune(*arguments, status=1).stderr


@pytest.mark.hopper
def test_a_run_on_sage_tracks_the_one_on_flash(finetune, tmp_path):
    for backend in ("flash", "sage"):
        settings = ("train.steps=200", "train.learning_rate=1e-3", f"model.attention.backend={backend}")
        finetune(BYTES, *settings, f"train.output_dir={backend}")
    (before, exact), (_, quantized) = (
        [line["loss"] for line in lines_of(tmp_path / backend / "held_out.jsonl")] for backend in ("flash", "sage")
    )
    assert quantized != exact and quantized == pytest.approx(exact, rel=0.02) and exact < before / 2
