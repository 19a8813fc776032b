"""A run writes only files that are its own, where the user means them to be."""

import re

import pytest

from tiny_runs import BPE, BYTES, PRETRAINED, TEXT, files_in, losses_of

OVERWRITE = ("train.output_dir=run", "train.overwrite=true")


@pytest.fixture(autouse=True)
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    (tmp_path / "run").mkdir()


@pytest.mark.parametrize("is_printed", [False, True])
def test_the_users_own_config_stays_as_it_is(program, tmp_path, is_printed):
    own = program(*BYTES, "--print-config") if is_printed else BYTES[0].read_text()
    (tmp_path / "run/config.yaml").write_text(own)
    for flags in (["train.resume=true"], ["train.resume=true", "train.steps=3"], ["train.overwrite=true"]):
        program("run/config.yaml", *BYTES[1:], "train.output_dir=run", *flags)
        assert (tmp_path / "run/config.yaml").read_text() == own
    assert "steps: 2\n" in (tmp_path / "run/config.resolved.yaml").read_text()


@pytest.mark.parametrize("name", ["model/config.json", "metrics.jsonl", "loss.svg"])
def test_a_file_that_no_run_wrote_is_not_overwritten(program, tmp_path, name):
    (tmp_path / "run" / name).parent.mkdir(exist_ok=True)
    (tmp_path / "run" / name).write_text("mine")
    assert f"holds {name}, which is no part of a run" in program(*BYTES, *OVERWRITE, status=1)
    assert files_in(tmp_path / "run") == {name: b"mine"}


def test_overwriting_leaves_one_runs_files_and_the_users(program, tmp_path):
    run, own = tmp_path / "run", {"notes.txt", "model/README.md"}
    program(*BPE, *OVERWRITE, "train.steps=3")
    for name in own:
        (run / name).write_text("mine")
    before = files_in(run)
    program(*BYTES, *OVERWRITE, "model.attention.backend=flash", status=1)
    assert files_in(run) == before

    program(*BYTES, *OVERWRITE)
    program(*BYTES, "train.output_dir=fresh")
    assert files_in(run).keys() == files_in(tmp_path / "fresh").keys() | own
    assert not (run / "config.resolved.yaml").exists()

    program(*BYTES, *OVERWRITE, "train.learning_rate=1e30", "train.steps=9", status=1)
    assert files_in(run).keys() == own | {"config.yaml", "metrics.jsonl", "held_out.jsonl", "loss.svg"}


def test_a_run_that_overwrites_its_own_pretrained_model_cannot_lose_it(program, tmp_path):
    program(*BPE, *OVERWRITE)
    model, last = files_in(tmp_path / "run/model"), losses_of(tmp_path / "run")[-1]
    again = (*PRETRAINED, *OVERWRITE, "model.pretrained=run")
    program(*again, "train.learning_rate=1e30", "train.steps=9", status=1)
    assert files_in(tmp_path / "run/model") == model
    program(*again)
    assert losses_of(tmp_path / "run")[0] == last and files_in(tmp_path / "run/model").keys() == model.keys()


def test_a_run_that_overwrites_its_own_model_config_cannot_lose_it(program, tmp_path):
    program(*BYTES, *OVERWRITE)
    again = (*BYTES, *OVERWRITE, "model.config=run/model/config.json")
    program(*again, "train.learning_rate=1e30", "train.steps=9", status=1)
    program(*again)


def test_lora_does_not_replace_the_base_of_its_adapter(program, tmp_path):
    program(*BPE, *OVERWRITE)
    before = files_in(tmp_path / "run")
    output = program(*PRETRAINED, *OVERWRITE, "model.pretrained=run", "model.lora.rank=2", status=1)
    assert "which the adapter of model.lora needs" in output and files_in(tmp_path / "run") == before


def test_resuming_a_finished_run_leaves_the_config_that_trained_it(program, tmp_path):
    program(*BYTES, "train.output_dir=run", "train.resume=true")
    saved = (tmp_path / "run/config.yaml").read_text()
    (tmp_path / "other.txt").write_text(TEXT.upper())
    assert "has taken all of its steps" in program("run/config.yaml", "data.path=other.txt")
    assert (tmp_path / "run/config.yaml").read_text() == saved


@pytest.mark.parametrize("output", ["notes/run", "notes"])
def test_a_run_does_not_train_on_what_it_wrote(program, tmp_path, output):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/text.txt").write_text(TEXT)
    run = (*BYTES, "data.path=notes", f"train.output_dir={output}", "train.resume=true")
    first, second = (re.search(r"\d+ tokens to train on", program(*run, f"train.steps={steps}")) for steps in (2, 3))
    assert first[0] == second[0]


def test_a_tilde_is_the_home_folder(program, tmp_path, offline):
    home = offline | {"HOME": str(tmp_path / "run")}
    (tmp_path / "text.txt").rename(tmp_path / "run/text.txt")
    program(*BYTES, "data.path=~/text.txt", "train.output_dir=~/first", env=home)
    program(*PRETRAINED, "data.path=~/text.txt", "model.pretrained=~/first", "train.output_dir=~/next", env=home)
    assert (tmp_path / "run/next/model").exists() and not (tmp_path / "~").exists()


@pytest.mark.parametrize("argument", ["data.path=", "train.output_dir=", "model.pretrained=''"])
def test_an_empty_value_is_an_error(program, argument):
    assert "is empty; to set none, write" in program(*BYTES, argument, status=1)


def test_a_name_may_open_as_yaml_does(program, tmp_path):
    (tmp_path / "text.txt").rename(tmp_path / "[draft] a.txt")
    program(*BYTES, "data.path=[draft] a.txt", "train.output_dir=[1]")
    program("[1]/config.yaml", "train.output_dir={again}", "data.prepared=null")
    assert losses_of(tmp_path / "{again}") == losses_of(tmp_path / "[1]")
