"""Prepared data is tied to its source, and training maps it."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf

from tiny_runs import BYTES, CLASSIFIER, OTHER_TEXT, TEXT, losses_of, peak_memory, write_bert, write_gpt2, write_rows


@pytest.fixture(autouse=True)
def texts(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    (tmp_path / "other.txt").write_text(OTHER_TEXT)


def folder_of(printed):
    return Path(printed.splitlines()[-1].removeprefix("data.prepared="))


def test_a_saved_config_trains_on_the_data_that_it_names_now(program, tmp_path):
    def losses(name, *arguments):
        program(*arguments, f"train.output_dir={name}")
        return losses_of(tmp_path / name)

    first, other = losses("first", *BYTES), losses("other", *BYTES, "data.path=other.txt")
    assert first != other == losses("by argument", "first/config.yaml", "data.path=other.txt")
    saved = (tmp_path / "first/config.yaml").read_text()
    (tmp_path / "edited.yaml").write_text(saved.replace("text.txt", "other.txt"))
    assert losses("by edit", "edited.yaml") == other
    (tmp_path / "text.txt").write_text(OTHER_TEXT)
    assert losses("by new text", "first/config.yaml") == other
    shutil.rmtree(tmp_path / "cache")
    assert losses("without cache", "other/config.yaml") == other


def test_a_saved_config_notices_a_new_file_in_its_folder(program, tmp_path):
    (tmp_path / "texts").mkdir()
    (tmp_path / "text.txt").rename(tmp_path / "texts/a.txt")
    first = program(*BYTES, "data.path=texts", "train.output_dir=first")
    (tmp_path / "other.txt").rename(tmp_path / "texts/b.txt")
    second = program("first/config.yaml", "train.output_dir=second")
    assert int(first.split()[0]) < len(TEXT) < int(second.split()[0])


def test_data_from_before_the_record_gives_way_to_an_argument(program, tmp_path):
    program(*BYTES, "train.output_dir=first")
    for record in tmp_path.glob("cache/heddle/prepared/*/source.json"):
        record.unlink()
    assert "cannot read absent.txt" in program("first/config.yaml", "data.path=absent.txt", status=1)


def test_data_named_in_an_argument_needs_no_python_and_must_fit(program, tmp_path, offline):
    prepared = program(*BYTES, "--prepare-only").strip()
    without_python = offline | {"PATH": str(tmp_path)}
    assert "cannot start python3" in program(*BYTES, env=without_python, status=1)
    for path in ("./text.txt", "null"):
        program(*BYTES, prepared, f"data.path={path}", "data.sequence_length=8", env=without_python)
    assert 'with data.path = "text.txt"' in program(*BYTES, prepared, "data.path=other.txt", status=1)
    assert 'with data.tokenizer = "bytes"' in program(*BYTES, prepared, "data.tokenizer=bpe", status=1)
    write_gpt2(tmp_path / "gpt2")
    assert "another tokenizer" in program(*BYTES, prepared, "model={pretrained: gpt2}", status=1)
    (tmp_path / "text.txt").write_text(OTHER_TEXT)
    assert "before text.txt last changed" in program(*BYTES, prepared, env=without_python)
    (tmp_path / "text.txt").unlink()
    program("runs/bytes-1/config.yaml", env=without_python)


def test_a_config_with_prepared_data_alone_never_falls_back_on_the_built_in_text(program, tmp_path):
    shutil.copytree(folder_of(program(*BYTES, "--prepare-only")), tmp_path / "mine")
    (tmp_path / "own.yaml").write_text(BYTES[0].read_text().replace("path: null", "prepared: mine"))
    settings = [setting for setting in BYTES[1:] if not setting.startswith("data.path")]
    assert 'was made from "text.txt"; this run uses it' in program("own.yaml", *settings, "data.encoding=ascii")
    shutil.rmtree(tmp_path / "mine")
    assert "mine is not a folder" in program("own.yaml", *settings, status=1)


def test_a_hundred_times_the_tokens_take_about_the_same_memory(program, build, tmp_path):
    prepared = program(*BYTES, "--prepare-only").strip()

    def peak(size):
        os.truncate(folder_of(prepared) / "tokens.bin", size)
        return peak_memory(build / "heddle-finetune", *BYTES, "data.sequence_length=128", prepared, cwd=tmp_path)

    assert peak(200_000_000) - peak(2_000_000) < 30_000_000


def test_a_hundred_times_the_rows_take_about_the_same_memory(program, build, tmp_path):
    write_bert(tmp_path / "bert")
    write_rows(tmp_path / "rows.csv", ["no", "yes"])
    prepared = program(*CLASSIFIER, "--prepare-only").strip()

    def peak(rows):
        np.full(rows, 40, np.int32).tofile(folder_of(prepared) / "lengths.bin")
        for name, row_bytes in (("tokens.bin", 160), ("labels.bin", 4), ("openings.bin", 128)):
            (folder_of(prepared) / name).write_bytes(b"")
            os.truncate(folder_of(prepared) / name, rows * row_bytes)
        return peak_memory(build / "heddle-finetune", *CLASSIFIER, prepared, cwd=tmp_path)

    assert peak(1_000_000) - peak(10_000) < 60_000_000


def test_rows_from_all_over_a_long_table_score_as_in_transformers(program, tmp_path):
    write_bert(tmp_path / "bert", initializer_range=1.0)
    write_rows(tmp_path / "rows.csv", ["flax", "silk", "wool"], count=1000)
    printed = program(*CLASSIFIER, "train.batch_size=100", "train.learning_rate=0.1", "train.output_dir=run")
    rows = [line.split(",") for line in (tmp_path / "rows.csv").read_text().splitlines()[1:]]
    held_out = [rows[n] for n in torch.randperm(1000, generator=torch.Generator().manual_seed(0))[:200]]
    model = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "run/model").eval()
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    batch = tokenizer([text for text, _ in held_out], padding=True, return_tensors="pt")
    labels = torch.tensor([model.config.label2id[label] for _, label in held_out])
    assert losses_of(tmp_path / "run")[-1] == pytest.approx(model(**batch, labels=labels).loss.item(), rel=1e-4)
    assert all(f"({label}): {text}\n" in printed for text, label in held_out[:5])
