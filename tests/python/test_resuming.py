"""No way to start, stop or resume a run loses what it has trained."""

import json
import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tiny_runs import BYTES, CLASSIFIER, PRETRAINED, TEXT, files_in, losses_of, write_bert, write_gpt2, write_rows

LORA = (*PRETRAINED, "model.pretrained=base", "model.lora.rank=2", "train.learning_rate=0.05", "train.output_dir=run")
RESUME = ("train.resume=true", "train.steps=4")
RELEASED = Path(__file__).parents[1] / "release/0.2.0/runs"

# Preloaded, this stops a process before each call that takes a name away.
PAUSES = """
#include <dlfcn.h>
#include <errno.h>
int raise(int);
#include <string.h>
#define PAUSE(name) int name(long a, long b, long c, long d, long e) { \\
  raise(SIGNAL); \\
  if (LACKS_EXCHANGE && !strcmp(#name, "renameat2")) return errno = EINVAL, -1; \\
  return ((int (*)(long, long, long, long, long))dlsym(RTLD_NEXT, #name))(a, b, c, d, e); }
"""
PAUSES += "".join(f"PAUSE({name})" for name in ("rename", "renameat2", "remove", "rmdir", "unlink", "unlinkat"))


@pytest.fixture(autouse=True)
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)


@pytest.fixture
def states_during(program, build, tmp_path, offline):
    """Runs the program, and returns each different thing that `look` sees at a moment when a kill could come."""

    def run(arguments, look, lacks_exchange=False):
        compiler = [
            "cc",
            "-w",
            "-shared",
            "-fPIC",
            "-D_GNU_SOURCE",
            f"-DSIGNAL={signal.SIGSTOP:d}",
            f"-DLACKS_EXCHANGE={lacks_exchange:d}",
        ]
        subprocess.run([*compiler, "-xc", "-", "-o", tmp_path / "pauses.so"], input=PAUSES, text=True, check=True)
        command = [build / "heddle-finetune", *arguments, program(*arguments, "--prepare-only").strip()]
        states = [look()]
        with subprocess.Popen(command, cwd=tmp_path, env=offline | {"LD_PRELOAD": tmp_path / "pauses.so"}) as process:
            while os.WIFSTOPPED(status := os.waitpid(process.pid, os.WUNTRACED)[1]):
                if (state := look()) != states[-1]:
                    states.append(state)
                process.send_signal(signal.SIGCONT)
        assert status == 0 and states[-1] == look()
        return states

    return run


@pytest.mark.parametrize("place", ["in the run", "behind a link", "on NFS"])
def test_a_kill_at_any_moment_leaves_the_old_model_or_the_new_one(program, states_during, tmp_path, place):
    program(*BYTES, "train.output_dir=run")
    model = tmp_path / "run/model"
    (model / "notes").mkdir()
    (model / "notes/README.md").write_text("mine")
    if place == "behind a link":
        model.symlink_to(model.rename(tmp_path / "elsewhere"))

    def look():
        return files_in(model if model.exists() or place != "on NFS" else tmp_path / "run/.model.previous")

    again = (*BYTES, "model.pretrained=run", "train.output_dir=run", "train.overwrite=true")
    old, new = states_during(again, look, lacks_exchange=place == "on NFS")
    assert old.keys() == new.keys() and new["notes/README.md"] == b"mine"
    assert model.is_symlink() == (place == "behind a link") and not [*tmp_path.glob("**/.*")]


def test_a_kill_at_any_moment_leaves_a_whole_adapter_or_none(program, states_during, tmp_path):
    write_gpt2(tmp_path / "base")
    program(*LORA)
    old, gone, new = states_during(
        (*LORA, "train.overwrite=true", "train.seed=1"), lambda: files_in(tmp_path / "run/adapter")
    )
    assert not gone and old.keys() == new.keys()


def test_a_finished_run_of_which_only_the_adapter_is_left_is_not_started_anew(program, tmp_path):
    shutil.copytree(RELEASED, tmp_path, symlinks=True, dirs_exist_ok=True)
    for gone in ("model", "checkpoints"):
        shutil.rmtree(tmp_path / "lora" / gone)
    before = files_in(tmp_path / "lora")
    assert "no checkpoint to resume" in program("lora/config.yaml", *RESUME, status=1)
    assert files_in(tmp_path / "lora") == before


def test_what_a_resumed_lora_run_freezes_stays_in_all_that_it_saves(program, tmp_path):
    write_bert(tmp_path / "bert")
    write_rows(tmp_path / "rows.csv", ["a", "b"])
    run = (*CLASSIFIER, "model.lora.rank=2", "train.keep_checkpoints=1", "train.output_dir=run")
    program(*run)
    trained = load_file(tmp_path / "run/adapter/adapter_model.safetensors")
    program(*run, *RESUME, "train.freeze=[classifier, '*.attention']")
    program(*run, *RESUME, "train.freeze=[classifier, '*.attention']", "train.steps=6")
    saved = load_file(tmp_path / "run/adapter/adapter_model.safetensors")
    assert saved.keys() == trained.keys()
    for name, tensor in trained.items():
        assert torch.equal(saved[name], tensor) == ("classifier" in name or ".attention." in name), name


def test_a_lora_run_resumes_only_over_the_very_same_base(program, tmp_path):
    write_gpt2(tmp_path / "base")
    program(*LORA)
    file = tmp_path / "base/model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    changed = weights["transformer.wte.weight"].clone()
    changed[1:4] = changed[[2, 3, 1]]
    save_file(weights | {"transformer.wte.weight": changed}, file)
    assert "the frozen tokens.weight is not the one" in program(*LORA, *RESUME, status=1)
    save_file(weights, file, {"saved": "again"})
    assert "Resuming from" in program(*LORA, *RESUME)


def test_a_run_does_not_resume_under_another_config_json(program, tmp_path):
    shutil.copytree(RELEASED / "llama", tmp_path / "base")
    program(*LORA)
    file = tmp_path / "base/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rms_norm_eps": 0.1}))
    assert "rms_norm_eps in the model's config.json has changed" in program(*LORA, *RESUME, status=1)


def test_a_resumed_run_holds_out_nothing_that_it_has_trained_on(program):
    program(*BYTES)
    assert "has trained on; keep its data.held_out" in program(*BYTES, *RESUME, "data.held_out=0.5", status=1)
    program(*BYTES, *RESUME, "data.eval_path=text.txt")
    assert "has trained on" in program(*BYTES, *RESUME, status=1)


def test_a_saved_config_holds_no_order_to_overwrite(program, tmp_path):
    program(*BYTES, "train.output_dir=run", "train.overwrite=true")
    before, saved = files_in(tmp_path / "run"), (tmp_path / "run/config.yaml").read_text()
    assert "overwrite: false" in saved
    (tmp_path / "released.yaml").write_text(saved.replace("overwrite: false", "overwrite: true"))
    for config in ("run/config.yaml", "released.yaml"):
        assert "already holds a run" in program(config, "train.seed=1", status=1)
    assert files_in(tmp_path / "run") == before
    program("run/config.yaml", "train.seed=1", "train.overwrite=true")


def test_a_saved_config_resumes_the_run_that_it_lies_in(program, tmp_path):
    def steps_of(run):
        return len(losses_of(tmp_path / run, "metrics.jsonl"))

    program(*BYTES)
    shutil.copytree(tmp_path / "runs/bytes-1", tmp_path / "runs/bytes-2")
    assert "Resuming from runs/bytes-1/" in program("runs/bytes-1/config.yaml", *RESUME)
    shutil.copytree(tmp_path / "runs/bytes-1", tmp_path / "copy")
    program("copy/config.yaml", *RESUME, "train.steps=5")
    assert {run.name: steps_of(run) for run in tmp_path.glob("runs/*")} == {"bytes-1": 4, "bytes-2": 2}

    config = tmp_path / "copy/config.yaml"
    config.write_text(config.read_text().replace("output_dir: copy", "output_dir: second"))
    program("copy/config.yaml", "train.steps=6")
    assert (steps_of("copy"), steps_of("second")) == (5, 6)


@pytest.mark.parametrize("change", [("text.txt", "other.txt"), ("initial_weights: null", "initial_weights: adapter")])
def test_a_command_resumes_its_own_run_and_not_a_later_one_on_other_data_or_weights(program, tmp_path, change):
    program(*BYTES)
    config = shutil.copytree(tmp_path / "runs/bytes-1", tmp_path / "runs/bytes-2") / "config.yaml"
    config.write_text(config.read_text().replace(*change))
    assert "Resuming from runs/bytes-1/" in program(*BYTES, *RESUME)


@pytest.mark.parametrize("lora", ["null", "{rank: 2}"])
def test_the_advice_on_memory_applies_to_the_run(program, tmp_path, lora):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (1_500_000_000, 1_500_000_000))

    # The MLP's activations of this batch take 1.6 GB.
    shutil.copytree(RELEASED / "llama", tmp_path / "base")
    weights = load_file(tmp_path / "base/model.safetensors")
    wide = {name: torch.zeros((4, 50_000) if "down" in name else (50_000, 4)) for name in weights if "mlp" in name}
    save_file(weights | wide, tmp_path / "base/model.safetensors")
    file = tmp_path / "base/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"intermediate_size": 50_000}))
    output = program(*LORA, f"model.lora={lora}", "train.batch_size=250", status=1, preexec_fn=limit_memory)
    assert "take a smaller model.pretrained" in output and "model.layers" not in output
    assert ("model.lora" in output) == (lora == "null")
