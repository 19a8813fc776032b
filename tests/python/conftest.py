import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def build():
    return Path(os.environ.get("HEDDLE_BUILD_DIR", ROOT / "build"))


@pytest.fixture(scope="session")
def heddle(build):
    torch.ops.load_library(build / "libheddle.so")
    return torch.ops.heddle


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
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
def finetune(tmp_path, offline):
    def run(*arguments, status=0):
        command = [ROOT / "scripts/finetune", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=offline, capture_output=True, text=True, errors="replace")
        assert done.returncode == status, done.stderr
        return done

    return run
