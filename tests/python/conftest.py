import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parents[2]


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: the test needs a GPU, and scripts/test-gpu runs it")
    config.addinivalue_line("markers", "hopper: the same, and the GPU must be a Hopper")


def pytest_itemcollected(item):
    if item.get_closest_marker("hopper"):
        item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if item.get_closest_marker("hopper") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("no Hopper GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A test that skipped itself for want of a GPU would run nowhere, since scripts/test-gpu goes by the marks."""
    report = yield
    if report.skipped and not item.get_closest_marker("gpu") and re.search("GPU|CUDA", str(report.longrepr)):
        report.outcome, report.longrepr = "failed", "A test that needs a GPU takes `device`, or the mark gpu or hopper."
    return report


@pytest.fixture(scope="session")
def build():
    return Path(os.environ.get("HEDDLE_BUILD_DIR", ROOT / "build")).resolve()


@pytest.fixture(scope="session")
def prefix(build, tmp_path_factory):
    """The folder in which the build is installed."""
    folder = tmp_path_factory.mktemp("prefix")
    subprocess.run(["cmake", "--install", build, "--prefix", folder], check=True, stdout=subprocess.DEVNULL)
    return folder


@pytest.fixture(scope="session")
def heddle(build):
    torch.ops.load_library(build / "libheddle.so")
    return torch.ops.heddle


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def probe(build, tmp_path):
    def run(kind, folder, **tensors):
        save_file(tensors, tmp_path / "in")
        subprocess.run([build / "tests/model_probe", kind, folder, tmp_path / "in", tmp_path / "out"], check=True)
        return load_file(tmp_path / "out")

    return run


@pytest.fixture
def offline(tmp_path):
    """An environment without the hub or the user's caches, in which NCCL's ranks can share one GPU."""
    caches = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    return os.environ | caches | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "OMP_NUM_THREADS": "1"}


@pytest.fixture
def finetune(request, build, tmp_path, offline):
    """Runs the script, which also builds. A GPU test starts the program itself, whose build may come from elsewhere."""
    program = build / "heddle-finetune" if request.node.get_closest_marker("gpu") else ROOT / "scripts/finetune"

    def run(*arguments, status=0):
        command = [program, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=offline, capture_output=True, text=True, errors="replace")
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture
def program(build, tmp_path, offline):
    """Runs heddle-finetune itself, which starts sooner than the script, and returns all that it prints."""

    def run(*arguments, status=0, env=offline, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        command = [build / "heddle-finetune", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=env, timeout=120, **pipes, **options)
        assert done.returncode == status, done.stdout
        return done.stdout

    return run


@pytest.fixture
def predict(build, tmp_path, offline):
    """Runs heddle-predict on the CPU, and returns its output, or its error if it is expected to fail."""

    def run(*arguments, status=0):
        command = [build / "heddle-predict", *arguments, "--device=cpu"]
        done = subprocess.run(command, cwd=tmp_path, env=offline, capture_output=True, text=True, errors="replace")
        assert done.returncode == status, done.stderr
        return done.stdout if status == 0 else done.stderr

    return run
