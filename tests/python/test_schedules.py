"""How long a run trains, at which rates, and which of its models it saves."""

import json
import os
import re
import signal

import pytest
import torch
from safetensors.torch import load_file

from tiny_runs import BYTES, CONFIGS, OTHER_TEXT, TEXT, lines_of

BY_EPOCHS = (*(key for key in BYTES if key != "train.steps=2"), "train.batch_size=16", "train.output_dir=run")


@pytest.fixture(autouse=True)
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)


def test_epochs_replace_the_files_steps_and_hold_when_the_batch_changes(program, tmp_path):
    output = program(*BY_EPOCHS, "train.epochs=1.5")
    windows = -(-int(re.search(r"(\d+) tokens to train on", output)[1]) // 16)
    epochs = [line["epoch"] for line in lines_of(tmp_path / "run/metrics.jsonl")]
    assert epochs == [16 * step / windows for step in range(1, len(epochs) + 1)] and epochs[-2] < 1.5 <= epochs[-1]
    assert f"step {len(epochs)}/{len(epochs)}  epoch {epochs[-1]:.2f}  loss" in output
    assert [line["step"] for line in lines_of(tmp_path / "run/held_out.jsonl")] == [0, -(-windows // 16), len(epochs)]

    program("run/config.yaml", "train.resume=true", "train.epochs=3", "train.batch_size=40")
    *_, before_last, last = (line["epoch"] for line in lines_of(tmp_path / "run/metrics.jsonl"))
    assert before_last < 3 <= last
    assert "epochs: null\n  steps: 7\n" in program("run/config.yaml", "train.steps=7", "--print-config")


def test_the_schedule_and_the_betas_reach_the_optimizer(program, tmp_path):
    keys = ("train.schedule=linear", "train.final_rate_ratio=0.25", "train.betas=[0, 0]", "train.learning_rate=0.04")
    program(*BYTES, *keys, "train.steps=4", "train.output_dir=run")
    rates = [line["learning_rate"] for line in lines_of(tmp_path / "run/metrics.jsonl")]
    assert rates == pytest.approx([0.04, 0.03, 0.02, 0.01])
    # Without any memory, the moments are the last gradient and its square.
    state = load_file(tmp_path / "run/checkpoints/step-4.safetensors")
    first, second = (state[f"optimizer/norm.weight/{name}"] for name in ("exp_avg", "exp_avg_sq"))
    torch.testing.assert_close(first.square(), second, rtol=1e-3, atol=1e-12)


def test_the_best_model_is_saved_also_by_a_run_that_was_resumed(program, predict, tmp_path):
    # The held-out text is another, so the model soon gets worse at it.
    (tmp_path / "other.txt").write_text(OTHER_TEXT[:200])
    keys = ("data.eval_path=other.txt", "train.learning_rate=0.05", "train.schedule=constant", "train.eval_every=2")
    program(*BYTES, *keys, "train.steps=12", "train.save=best", "train.keep_checkpoints=1", "train.output_dir=run")
    program("run/config.yaml", "train.resume=true", "train.steps=16")
    best = min(lines_of(tmp_path / "run/held_out.jsonl")[1:], key=lambda line: line["loss"])
    saved = json.loads((tmp_path / "run/model/held_out.json").read_text())
    assert best["step"] < 12 and (saved["step"], saved["loss"]) == (best["step"], best["loss"])
    names = {file.name for file in (tmp_path / "run/checkpoints").iterdir()}
    assert names == {f"step-{best['step']}.safetensors", "step-16.safetensors"}
    checkpoint = load_file(tmp_path / f"run/checkpoints/step-{best['step']}.safetensors")
    model = load_file(tmp_path / "run/model/model.safetensors")
    assert model["transformer.wte.weight"].equal(checkpoint["model/tokens.weight"])
    predict("run", "a", "--max-tokens=1")


def test_a_run_that_turns_to_the_best_model_keeps_its_last_one_if_none_is_better(program, tmp_path):
    program(*BYTES, "train.output_dir=run")
    weights = (tmp_path / "run/model/model.safetensors").read_bytes()
    worse = ("train.steps=4", "train.learning_rate=3", "train.eval_every=1", "train.keep_checkpoints=1")
    assert "best model, of step 2" in program("run/config.yaml", "train.resume=true", "train.save=best", *worse)
    assert (tmp_path / "run/model/model.safetensors").read_bytes() == weights


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["train.epochs=1", "train.steps=5"], "cannot be combined with train.steps"),
        (["train.save=best"], "needs train.eval_every or train.epochs"),
        (["train.betas=[0.9]"], "must be two numbers in [0, 1)"),
    ],
)
def test_keys_that_cannot_work_are_refused(program, keys, message):
    assert message in program(CONFIGS / "bytes.yaml", *keys, "--print-config", status=1)


def test_a_part_of_an_epoch_takes_a_step_however_small_it_is(program, tmp_path):
    program(*BY_EPOCHS, "train.epochs=0.0001")
    assert len(lines_of(tmp_path / "run/metrics.jsonl")) == 1


def test_the_advised_command_finishes_a_run_by_epochs_with_its_best_model(program, predict, tmp_path):
    program(*BY_EPOCHS, "train.epochs=1", "train.save=best")
    # The first line of output finds the pipe closed, which stops the run after a step.
    reader, writer = os.pipe()
    os.close(reader)
    more = ("run/config.yaml", "train.resume=true", "train.epochs=9", "train.log_every=1")
    program(*more, status=128 + signal.SIGPIPE, preexec_fn=lambda: os.dup2(writer, 1))
    os.close(writer)
    program(*predict("run", "a", status=1).split("`")[1].split()[1:])
    *_, before, last = lines_of(tmp_path / "run/held_out.jsonl")
    assert last["loss"] < before["loss"] and json.loads((tmp_path / "run/model/held_out.json").read_text()) == last
