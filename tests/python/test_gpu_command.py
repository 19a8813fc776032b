"""scripts/test-gpu, on stand-ins for the driver, LibTorch and the tests."""

import os
import re
import shutil
import subprocess

import pytest

from conftest import ROOT

STAND_IN_TORCH = """
import os, types
cuda = types.SimpleNamespace(is_available=lambda: "NO_GPU" not in os.environ, get_device_capability=lambda: (8, 0))
manual_seed = lambda seed: None
"""
STAND_IN_TESTS = """
import pytest

def test_good(device, finetune, predict):
    assert device == "cuda" and finetune("--help").returncode == 0 and predict("--help")

def test_good_without_a_gpu():
    assert False

def test_bad(device):
    assert 1 + 1 == 3

MARK.hopper
def test_newer_card():
    pass
""".replace("MARK", "@pytest.mark")
CROWDED_TESTS = """
import subprocess
import pytest

@pytest.mark.parametrize("setting", ["a b=1"])
def test_crowded_out_at_first(device, request, setting):
    script = '[ -e "$0" ] || { touch "$0"; echo "CUDA out of" memory >&2; exit 1; }'
    subprocess.run(["sh", "-c", script, request.path.with_name("ran before")], check=True)

def test_never_has_memory(device):
    raise RuntimeError("the GPU has only 0.3 GiB free")
"""


@pytest.fixture
def command(build, tmp_path):
    """Runs the command in a small copy of the repository, and returns its status and its output."""
    for name in ("scripts/test-gpu", "tests/python/conftest.py"):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(ROOT / name, tmp_path / name)
    shutil.copytree(ROOT / "tests/gpu", tmp_path / "tests/gpu")
    for name, text in {
        "tests/python/test_stand_in.py": STAND_IN_TESTS,
        "build/tests/gpu_programs.txt": "gpu_stand_in\n",
        "machine/nvidia-smi": '#!/bin/sh\n[ -n "$CARD" ] && echo "$CARD"\n',
        "machine/torch/__init__.py": STAND_IN_TORCH,
        "machine/safetensors/__init__.py": "",
        "machine/safetensors/torch.py": "load_file = save_file = None\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "machine/nvidia-smi").chmod(0o755)
    for name in ("tests/gpu_stand_in", "heddle-finetune", "heddle-predict"):
        shutil.copy(build / "tests/gpu_stand_in", tmp_path / "build" / name)

    def run(*arguments, card="NVIDIA H100, 9.0", **variables):
        variables |= {"CARD": card, "HEDDLE_BUILD_DIR": str(tmp_path / "build"), "TEST_TMPDIR": f"{tmp_path}/"}
        for name in ("PATH", "PYTHONPATH"):
            variables[name] = f"{tmp_path / 'machine'}:{os.environ.get(name, '')}"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run([tmp_path / "scripts/test-gpu", *arguments], env=os.environ | variables, **pipes)
        return done.returncode, done.stdout

    return run


def failures_in(output):
    return set(re.findall("^FAILED (.*)", output, re.MULTILINE))


def test_shards_run_each_test_once_and_the_huge_ones_first(command, tmp_path):
    status, output = command("good", "huge", "--python-jobs=0")
    assert status == 0 and "141 passed, 0 failed, 1 left out" in output, output
    assert len([*tmp_path.glob("ran *")]) == 100 and output.count("a shard of") > 4
    assert "a shard of 40" in output.splitlines()[1]
    assert "IsCrowdedOutAtFirst ran out of memory beside the others" in output


def test_every_bad_end_fails_and_takes_no_other_test_along(command):
    status, output = command("BadCuda", "--python-jobs=0")
    bad = ("Skips would skip", "Fails", "Crashes", "Faults", "NeverHasMemory")
    assert status == 1 and failures_in(output) == {f"BadCuda.{name}" for name in bad}
    assert "1 passed, 5 failed" in output and "no kernels for this GPU" in output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["Forgotten"], "1 tests of gpu_stand_in did not run"),
        (["Stuck", "--patience=1"], "silent for 1 s"),
        (["Stuck", "--timeout=3"], "out of time"),
        (["Late"], "outside any test"),
        (["Hopper"], "HopperCuda.Skips would skip"),
        (["Misspelt"], "no test ran"),
        (["--from", "absent.tar.xz"], "cannot unpack absent.tar.xz"),
    ],
)
def test_a_run_that_proves_nothing_fails(command, arguments, words):
    status, output = command(*arguments, "--python-jobs=0")
    assert status == 1 and words in output, output


def test_a_machine_without_a_gpu_fails(command):
    status, output = command(card="")
    assert status == 1 and "there is no GPU" in output


def test_a_program_that_is_not_built_fails(command, tmp_path):
    (tmp_path / "build/tests/gpu_stand_in").unlink()
    status, output = command("--python-jobs=0")
    assert status == 1 and "is not built" in output


def test_another_card_leaves_out_hoppers_tests_and_says_so(command):
    status, output = command("Hopper", "RunsOnce", "newer", "--python-jobs=1", card="NVIDIA A100, 8.0")
    assert status == 0 and "Left out: 2, since they are Hopper's" in output, output


def test_python_tests_are_judged_alike(command):
    status, output = command("--jobs=0", "--python-jobs=2")
    assert status == 1 and "1 passed, 2 failed" in output, output
    assert failures_in(output) == {"test_stand_in::test_bad[cuda]", "test_stand_in::test_newer_card would skip"}
    assert "0 passed, 3 failed" in command("--jobs=0", "--python-jobs=1", NO_GPU="1")[1]


def test_a_python_test_that_runs_out_of_memory_is_judged_alone(command, tmp_path):
    (tmp_path / "tests/python/test_crowded.py").write_text(CROWDED_TESTS)
    status, output = command("test_crowded", "--jobs=0", "--python-jobs=1")
    assert status == 1 and failures_in(output) == {"test_crowded::test_never_has_memory[cuda]"}, output
    assert "1 passed, 1 failed" in output and output.count("runs again alone") == 2


@pytest.mark.parametrize(("package", "words"), [("diffusers", "0 failed, 1 left out"), ("skimage", "1 failed, 0 left")])
def test_diffusers_is_the_only_package_that_may_be_missing(command, tmp_path, package, words):
    (tmp_path / f"machine/{package}.py").write_text(f"raise ModuleNotFoundError(name='{package}')")
    (tmp_path / "tests/python/test_more.py").write_text(f"import pytest\ndevice = pytest.importorskip('{package}')")
    assert f"1 passed, {words}" in command("test_good", "--jobs=0", "--python-jobs=2")[1]


def test_a_packed_build_needs_nothing_of_its_folder(command, tmp_path):
    assert command("--pack", tmp_path / "packed.tar.xz")[0] == 0
    shutil.rmtree(tmp_path / "build")
    status, output = command("--from", tmp_path / "packed.tar.xz", "RunsOnce", "test_good", "--python-jobs=1")
    assert status == 0 and "101 passed" in output, output


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("(C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized due to a call", 1),
        ("(C7517) warpgroup.wait is injected in around line 9 by compiler to allow use of registers", 1),
        ("Used 168 registers", 0),
    ],
)
def test_a_serialized_wgmma_leaves_no_object_for_a_warm_build_to_trust(tmp_path, message, status):
    compiler = ["sh", "-c", f'echo "ptxas info : {message}" >&2; touch "$1"', "-o", tmp_path / "kernel.o"]
    done = subprocess.run([ROOT / "cmake/refuse-serialized-wgmma", *compiler], capture_output=True, text=True)
    assert done.returncode == status and message in done.stderr
    assert (tmp_path / "kernel.o").exists() == (status == 0)
