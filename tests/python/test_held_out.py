"""What a run holds out is never trained on, however its data changes before it resumes."""

import random
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tiny_runs import BRIEF, BYTES, CLASSIFIER, CONFIGS, WORDS, losses_of, write_bert
from tiny_tokenizers import write_json_lines

RELEASE = Path(__file__).parents[1] / "release/0.1.0/runs"
# The weights stay as they are, so the held-out loss changes only if the held-out data does.
STILL = ("train.learning_rate=0", "train.output_dir=run", "train.resume=true", "train.eval_batches=99")


def sentences(count, seed=0):
    choose = random.Random(seed)
    return [" ".join(choose.choices(WORDS[5:9], k=choose.randint(5, 9))) for _ in range(count)]


def sizes_in(printed):
    return tuple(map(int, re.search(r"(\d+) \w+ (?:in \d+ rows )?to train on, (\d+) held out", printed).groups()))


@pytest.mark.parametrize("task", ["language_modelling", "classification"])
def test_a_row_stays_on_its_side_when_rows_are_added_moved_or_removed(program, tmp_path, task):
    write_bert(tmp_path / "bert", initializer_range=1.0)
    run = (*(CLASSIFIER if task == "classification" else BYTES), "data.path=rows.jsonl", "data.sequence_length=64")

    def score(texts, steps):
        write_json_lines(tmp_path / "rows.jsonl", [{"text": text, "label": len(text) % 2} for text in texts])
        return sizes_in(program(*run, *STILL, f"train.steps={steps}")), losses_of(tmp_path / "run")[-1]

    # The hashes of these two texts are over the fraction, so they are trained on.
    texts, removed, added = sentences(60), "wool silk", "flax red"
    (trained, held_out), loss = score([removed, *texts], 1)
    assert 3 <= held_out <= 20
    assert score([added, *reversed(texts), added], 2) == ((trained + 1, held_out), pytest.approx(loss, rel=1e-6))


def test_a_small_table_never_holds_out_a_row_that_it_has_trained_on(program, tmp_path):
    """Neither hash is under the fraction, so the lower one is held out."""
    run = (*BYTES, *STILL, "data.path=rows.jsonl")
    write_json_lines(tmp_path / "rows.jsonl", [{"text": text} for text in ("wool silk", "silk flax")])
    assert sizes_in(program(*run)) == (1, 1)
    write_json_lines(tmp_path / "rows.jsonl", [{"text": "wool silk"}] * 2)
    assert "no row left of those that the run holds out" in program(*run, "train.steps=3", status=1)


def test_an_image_stays_on_its_side(program, tmp_path):
    (tmp_path / "photos").mkdir()
    run = (CONFIGS / "autoencoder.yaml", *BRIEF, *STILL, "data.path=photos", "data.image_size=8", "data.crop_size=8")
    for number in range(12):
        Image.new("RGB", (8, 8), (20 * number, 0, 0)).save(tmp_path / f"photos/{number}.bmp")
    sizes = sizes_in(program(*run))
    for number in range(12):
        (tmp_path / f"photos/{number}.bmp").rename(tmp_path / f"photos/renamed {99 - number}.bmp")
    assert sizes_in(program(*run, "train.steps=3")) == sizes
    first, *_, last = losses_of(tmp_path / "run")
    assert last == pytest.approx(first, rel=1e-6)


def test_a_text_keeps_its_held_out_stretch_when_text_is_added_around_it(program, tmp_path):
    text, more = ("\n".join(sentences(40, seed)) for seed in (0, 1))
    (tmp_path / "text.txt").write_text(text)
    trained, held_out = sizes_in(program(*BYTES, *STILL))
    assert trained + held_out == len(text) - 1
    (tmp_path / "text.txt").write_text(text[:-300])
    assert "lost the start of the part that the run holds out" in program(*BYTES, *STILL, "train.steps=3", status=1)
    (tmp_path / "text.txt").write_text(more + text + more)
    assert sizes_in(program(*BYTES, *STILL, "train.steps=3")) == (trained + 2 * len(more), held_out)
    first, *_, last = losses_of(tmp_path / "run")
    assert last == pytest.approx(first, rel=1e-6)


def test_a_released_run_keeps_its_split_when_rows_are_added_at_the_end(program, tmp_path):
    shutil.copytree(RELEASE, tmp_path, symlinks=True, dirs_exist_ok=True)
    run = ("classification/config.yaml", "train.resume=true", "train.learning_rate=0", "data.prepared=null")
    header, *rows = (tmp_path / "labels.csv").read_text().splitlines(keepends=True)
    released = losses_of(tmp_path / "classification")[-1]
    (tmp_path / "labels.csv").write_text("".join([header, rows[1], *rows]))
    assert "rows may only be added at the data's end" in program(*run, "train.steps=5", status=1)
    for added in (1, 2):
        (tmp_path / "labels.csv").write_text("".join([header, *rows, *rows[:added]]))
        assert sizes_in(program(*run, f"train.steps={4 + added}")) == (18 + added, 6)
        assert losses_of(tmp_path / "classification")[-1] == pytest.approx(released, rel=1e-4)


def test_a_new_run_does_not_reuse_what_a_release_prepared(program, tmp_path):
    shutil.copytree(RELEASE, tmp_path, symlinks=True, dirs_exist_ok=True)
    printed = program("bytes/config.yaml", "train.output_dir=new")
    assert "was made by another release; data.path is prepared anew" in printed
