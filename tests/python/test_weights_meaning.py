"""The tokenizer, the classes and the attention options travel with checkpoints and models."""

import json
import shutil
from array import array
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tiny_runs import (
    BPE,
    BYTES,
    CLASSIFIER,
    OTHER_TEXT,
    PRETRAINED,
    TEXT,
    config_of,
    files_in,
    losses_of,
    write_bert,
    write_gpt2,
    write_rows,
)

RESUME = ("train.output_dir=run", "train.resume=true", "train.steps=4")
STILL = "train.learning_rate=0"


@pytest.fixture(autouse=True)
def data(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    write_rows(tmp_path / "rows.csv", ["b", "d"])


def test_a_run_resumes_with_its_own_tokenizer_after_the_text_has_changed(program, tmp_path):
    program(*BPE, "train.output_dir=run")
    tokenizer = (tmp_path / "run/model/tokenizer.json").read_text()
    assert "data.prepared has changed" not in program(*BPE, *RESUME, "train.steps=3")
    (tmp_path / "text.txt").write_text(OTHER_TEXT)
    foreign = program(*BPE, "--prepare-only").strip()
    assert "the tokenizer is not the one" in program(*BPE, *RESUME, foreign, status=1)
    for gone in ("cache", "run/model"):
        shutil.rmtree(tmp_path / gone)
    program(*BPE, *RESUME)
    assert (tmp_path / "run/model/tokenizer.json").read_text() == tokenizer
    [prepared] = (file.parent for file in tmp_path.glob("cache/heddle/prepared/*/tokens.bin"))
    ours = hf.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "run/model/tokenizer.json"))
    assert [*array("i", (prepared / "tokens.bin").read_bytes())] == ours.encode(OTHER_TEXT)


def test_new_tokenizer_settings_give_new_tokens_and_no_resumed_run(program, tmp_path):
    write_bert(tmp_path / "bert")
    write_rows(tmp_path / "rows.csv", ["a", "b"])
    program(*CLASSIFIER, "train.output_dir=run")
    (tmp_path / "bert/tokenizer_config.json").write_text('{"do_lower_case": false}')
    program("run/config.yaml", "train.output_dir=again")
    program(*CLASSIFIER, "train.output_dir=fresh")
    assert losses_of(tmp_path / "run") != losses_of(tmp_path / "again") == losses_of(tmp_path / "fresh")
    assert "the tokenizer's settings" in program(*CLASSIFIER, *RESUME, status=1)


def test_a_run_does_not_resume_as_another_function(program, tmp_path):
    program(*BPE, "train.output_dir=run")
    before = files_in(tmp_path / "run")
    assert "the tokenizer is not the one" in program(*BPE, *RESUME, "data.tokenizer=bytes", status=1)
    for change in ("attention.num_heads=4", "attention.scale=2", "sparse={pattern: {type: fixed}}"):
        assert f"model.{change.partition('=')[0]} has changed" in program(*BPE, *RESUME, f"model.{change}", status=1)
    assert files_in(tmp_path / "run") == before
    program(*BPE, *RESUME, "model.dropout=0.2", "model.attention.backend=reference")


def test_a_classifier_resumes_with_its_own_classes(program, tmp_path):
    write_bert(tmp_path / "bert")
    write_rows(tmp_path / "rows.csv", ["a", "b", "c"])
    program(*CLASSIFIER, "train.output_dir=run")
    write_rows(tmp_path / "rows.csv", ["b", "c", "d"])
    assert "no class for 'd'" in program(*CLASSIFIER, *RESUME, status=1)
    write_rows(tmp_path / "rows.csv", ["b", "c"])
    program(*CLASSIFIER, *RESUME, "train.steps=20", "train.learning_rate=0.05")
    assert config_of(tmp_path / "run")["id2label"] == {"0": "a", "1": "b", "2": "c"}
    assert load_file(tmp_path / "run/model/model.safetensors")["classifier.bias"].argmin() == 0


def test_known_labels_keep_their_rows_of_a_pretrained_head(program, tmp_path):
    write_bert(tmp_path / "bert", hf.BertForSequenceClassification, id2label={0: "d", 1: "z", 2: "b"})
    write_rows(tmp_path / "rows.csv", ["a", "b", "d"])
    printed = program(*CLASSIFIER, STILL, "train.output_dir=run")
    assert "keeps its rows for 2 of its 3 labels; new: 'a'; dropped: 'z'" in printed
    before, after = (load_file(tmp_path / folder / "model.safetensors") for folder in ("bert", "run/model"))
    assert torch.equal(after["classifier.weight"][1:], before["classifier.weight"][[2, 0]])
    assert config_of(tmp_path / "run")["label2id"] == {"a": 0, "b": 1, "d": 2}


@pytest.mark.parametrize(
    "options",
    [
        ["model.attention.scale=30", "model.attention.window_left=2", "model.attention.softcap=3"],
        ["model.attention.num_kv_heads=1", "model.attention.head_dim=4", "model.attention.bias=false"],
        ["model.sparse={pattern: {type: sliding_window, num_sliding_window_blocks: 1}}"],
    ],
    ids=["scores", "shapes", "sparse"],
)
def test_a_model_keeps_its_attention_options(program, tmp_path, options):
    long = ("data.sequence_length=48", "train.learning_rate=0.05")
    assert "Hugging Face's model lacks" in program(*BPE, *long, *options, "train.output_dir=run")
    (tmp_path / "run/model").rename(tmp_path / "moved")
    program(*PRETRAINED, *long, "model.pretrained=moved", "train.output_dir=next")
    assert losses_of(tmp_path / "next")[0] == losses_of(tmp_path / "run")[-1]


def test_a_model_from_before_the_heddle_key_has_the_options_and_the_tokenizer_of_its_run(program, tmp_path):
    program(*BYTES, "model.attention.window_left=1", "train.learning_rate=0.05", "train.output_dir=run")
    config = config_of(tmp_path / "run")
    del config["heddle"], config["transformers_weights"]
    config["model_type"] = "gpt2"
    (tmp_path / "run/model/config.json").write_text(json.dumps(config))
    program(*PRETRAINED, "model.pretrained=run", "train.output_dir=next")
    assert losses_of(tmp_path / "next")[0] == losses_of(tmp_path / "run")[-1]


@pytest.mark.parametrize(("own", "other"), [(BYTES, "bpe"), (BPE, "bytes")], ids=["bytes", "bpe"])
def test_a_run_from_scratch_is_a_pretrained_model_under_any_config(program, tmp_path, own, other):
    assert "Hugging Face" not in program(*own, "train.output_dir=first")
    program(*own, "model.pretrained=first", "train.output_dir=second")
    program(*PRETRAINED, "model.pretrained=second/model", "train.output_dir=third")
    first, second, third = (losses_of(tmp_path / name) for name in ("first", "second", "third"))
    assert (second[0], third[0]) == (first[-1], second[-1])
    assert "its own tokenizer" in program(*own, "model.pretrained=third", f"data.tokenizer={other}", status=1)


def test_gpt2_loads_with_its_tied_weight_under_either_name(program, tmp_path):
    write_gpt2(tmp_path / "gpt2")
    file, settings = tmp_path / "gpt2/model.safetensors", (*PRETRAINED, "model.pretrained=gpt2")
    program(*settings, "train.output_dir=usual")
    weights = load_file(file)
    weights["lm_head.weight"] = weights.pop("transformer.wte.weight")
    save_file(weights, file)
    program(*settings, "train.output_dir=renamed")
    assert losses_of(tmp_path / "renamed") == losses_of(tmp_path / "usual")


@pytest.mark.parametrize(
    ("write", "settings", "key", "others"),
    [
        (write_gpt2, PRETRAINED, "embd_pdrop", ["resid_pdrop", "attn_pdrop"]),
        (write_bert, CLASSIFIER, "classifier_dropout", ["hidden_dropout_prob", "attention_probs_dropout_prob"]),
    ],
    ids=["gpt2", "bert"],
)
def test_a_dropout_of_its_own_is_applied_and_saved(program, tmp_path, write, settings, key, others):
    write(tmp_path / "model", **dict.fromkeys(others, 0.0), **{key: 0.5})
    program(*settings, "model.pretrained=model", "train.output_dir=with")
    program(*settings, "model.pretrained=model", "model.dropout=0", "train.output_dir=without")
    assert losses_of(tmp_path / "with", "metrics.jsonl")[0] != losses_of(tmp_path / "without", "metrics.jsonl")[0]
    assert [config_of(tmp_path / "with")[name] for name in (key, *others)] == [0.5, 0, 0]
    assert not config_of(tmp_path / "without")[key]


def test_a_regression_model_becomes_a_classifier_for_transformers_too(program, tmp_path):
    write_bert(tmp_path / "bert", hf.BertForSequenceClassification, num_labels=1, problem_type="regression")
    assert "for regression" in program(*CLASSIFIER, "train.output_dir=run")
    model = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "run/model")
    result = model(torch.tensor([[2, 5, 3]]), labels=torch.tensor([1]))
    assert result.loss.item() == pytest.approx(-result.logits.log_softmax(1)[0, 1].item())


@pytest.mark.parametrize(
    "settings",
    [{"do_lower_case": False}, {"strip_accents": False, "truncation_side": "left", "tokenize_chinese_chars": False}],
    ids=["case", "others"],
)
def test_texts_have_the_tokens_that_transformers_gives_them(program, tmp_path, settings):
    write_bert(tmp_path / "bert")
    (tmp_path / "bert/tokenizer_config.json").write_text(json.dumps(settings))
    texts = ["Red wool", "réd 羊毛", "wool silk flax red"]
    (tmp_path / "rows.csv").write_text("text,label\n" + "".join(f"{text},{n % 2}\n" for n, text in enumerate(texts)))
    printed = program(*CLASSIFIER, "data.sequence_length=5", "--prepare-only")
    ours = array("i", (Path(printed.rpartition("data.prepared=")[2].strip()) / "tokens.bin").read_bytes())
    theirs = hf.AutoTokenizer.from_pretrained(tmp_path / "bert")(texts, truncation=True, max_length=5).input_ids
    assert [*ours] == [token for row in theirs for token in row]


def test_control_characters_reach_the_terminal_as_text(program, tmp_path):
    write_bert(tmp_path / "bert")
    (tmp_path / "rows.csv").write_text("text,label\n" + "wool\x1b[2J,a\x1b[31m\nsilk\x9b2J,b\x07\n" * 20)
    printed = program(*CLASSIFIER, "data.eval_path=rows.csv", "train.output_dir=run")
    assert config_of(tmp_path / "run")["id2label"]["0"] == "a\x1b[31m"
    printed += program(*CLASSIFIER, "train.device\x1b[2J=cpu", status=1) + program(*BYTES, STILL)
    assert "(a\\x1b[31m): wool\\x1b[2J" in printed and "device\\x1b[2J" in printed
    assert not [c for c in printed if c not in "\n\t" and (c < " " or "\x7f" <= c < "\xa0")]


def test_a_token_without_an_embedding_stops_only_a_run_whose_data_holds_it(program, tmp_path):
    write_gpt2(tmp_path / "gpt2")
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "gpt2/tokenizer.json")).backend_tokenizer
    tokenizer.add_special_tokens([f"<image {number}>" for number in range(30)])
    tokenizer.save(str(tmp_path / "gpt2/tokenizer.json"))
    program(*PRETRAINED, "model.pretrained=gpt2")
    (tmp_path / "text.txt").write_text(TEXT + "<image 29>")
    assert "the data holds one past that" in program(*PRETRAINED, "model.pretrained=gpt2", status=1)


def test_fresh_weights_have_the_configs_deviation(program, tmp_path):
    write_gpt2(tmp_path / "gpt2", initializer_range=0.5)
    write_bert(tmp_path / "bert", initializer_range=0.5)
    write_rows(tmp_path / "rows.csv", ["a", "b"])
    for run, name, weight in (
        (PRETRAINED, "gpt2", "transformer.wpe.weight"),
        (CLASSIFIER, "bert", "bert.embeddings.position_embeddings.weight"),
    ):
        program(*run, "model.pretrained=null", f"model.config={name}", "train.steps=0", f"train.output_dir=run/{name}")
        deviation = load_file(tmp_path / "run" / name / "model/model.safetensors")[weight].std()
        assert deviation.item() == pytest.approx(0.5, rel=0.1)
