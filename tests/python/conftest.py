import os
from pathlib import Path

import pytest
import torch


@pytest.fixture(scope="session")
def build():
    return Path(os.environ.get("HEDDLE_BUILD_DIR", Path(__file__).parents[2] / "build"))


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
