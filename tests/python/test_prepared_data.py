"""Prepared data is tied to its source, and training maps it."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf

from heddle.data.held_out import hash_of
from tiny_runs import (
    BYTES,
    CLASSIFIER,
    OTHER_TEXT,
    TEXT,
    WORDS,
    losses_of,
    peak_memory,
    write_bert,
    write_gpt2,
    write_rows,
)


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
        np.random.default_rng(0).integers(2**32, size=rows, dtype=np.uint32).tofile(folder_of(prepared) / "hashes.bin")
        for name, row_bytes in (("tokens.bin", 160), ("labels.bin", 4), ("openings.bin", 128)):
            (folder_of(prepared) / name).write_bytes(b"")
            os.truncate(folder_of(prepared) / name, rows * row_bytes)
        return peak_memory(build / "heddle-finetune", *CLASSIFIER, prepared, cwd=tmp_path)

    assert peak(1_000_000) - peak(10_000) < 60_000_000


def test_scoring_many_rows_of_many_classes_takes_flat_memory(program, build, tmp_path):
    write_bert(tmp_path / "bert")
    write_rows(tmp_path / "rows.csv", range(4000), count=4000)

    def peak(rows):
        write_rows(tmp_path / "test.csv", range(4000), count=rows)
        run = (*CLASSIFIER, "data.eval_path=test.csv", "train.batch_size=100", "train.steps=0")
        return peak_memory(build / "heddle-finetune", *run, program(*run, "--prepare-only").split()[-1], cwd=tmp_path)

    assert peak(10_000) - peak(100) < 50_000_000  # All the rows' scores would take 160 MB.


def test_a_classifier_reads_whole_texts_by_default(program, tmp_path):
    write_bert(tmp_path / "bert", max_position_embeddings=400)
    (tmp_path / "rows.csv").write_text(f"text,label\n{'wool ' * 300},a\n{'silk ' * 500},b\n")
    printed = program(*CLASSIFIER, "--prepare-only")
    assert "1 of 2 texts were cut at data.sequence_length = 400" in printed
    assert np.fromfile(folder_of(printed) / "lengths.bin", np.int32).tolist() == [302, 400]


def test_rows_from_all_over_a_long_table_score_as_in_transformers(program, tmp_path):
    write_bert(tmp_path / "bert", initializer_range=1.0)
    choose = random.Random(0)
    rows = [(" ".join(choose.choices(WORDS[5:], k=8)), choose.choice(WORDS[5:8])) for _ in range(1000)]
    (tmp_path / "rows.csv").write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in rows))
    printed = program(*CLASSIFIER, "train.batch_size=128", "train.learning_rate=0.1", "train.output_dir=run")
    drawn = sorted((int.from_bytes(hash_of(row[0]), "little"), row) for row in rows)
    held_out = [row for number, row in drawn if number < 0.2 * 2**32]
    model = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "run/model").eval()
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    batch = tokenizer([text for text, _ in held_out], padding=True, return_tensors="pt")
    labels = torch.tensor([model.config.label2id[label] for _, label in held_out])
    output, scores = (
        model(**batch, labels=labels),
        json.loads((tmp_path / "run/held_out.jsonl").read_text().splitlines()[-1]),
    )
    assert scores["loss"] == pytest.approx(output.loss.item(), rel=1e-4)
    assert scores["accuracy"] == pytest.approx((output.logits.argmax(1) == labels).double().mean().item())
    assert scores["majority_rate"] == pytest.approx(labels.bincount().max().item() / len(labels))
    assert all(f"({label}): {text}\n" in printed for text, label in held_out[:5])
