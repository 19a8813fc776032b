"""The Python package: its functions, and its check of the torch that loads it."""

import inspect
import os
import shutil
import subprocess
import sys

import pytest
import torch

import heddle
from conftest import ROOT


def test_every_operator_is_a_function_with_its_schema():
    names = {name.removeprefix("heddle::") for name in torch._C._dispatch_get_all_op_names() if "heddle::" in name}
    for name in (name for name in names if not name.startswith("_")):
        parameters = dict(inspect.signature(getattr(heddle, name)).parameters)
        shared = heddle.Options.__annotations__ if parameters.pop("options", None) else {}
        schema = [one for one in getattr(torch.ops.heddle, name).default._schema.arguments if one.name not in shared]
        assert [(one.name, one.kind == one.KEYWORD_ONLY, one.default) for one in parameters.values()] == [
            (one.name, one.kwarg_only, one.default_value if one.has_default_value() else inspect.Parameter.empty)
            for one in schema
        ]


def test_an_error_inside_a_transform_leaves_the_transform_working():
    def loss(x):
        doubled = x * 2
        stale, _ = doubled.unbind()
        doubled.mul_(2)
        with pytest.raises(RuntimeError, match="is a view and its base"):
            torch.ops.heddle.softmax(stale)
        return heddle.softmax(x)[0, 0]

    torch.testing.assert_close(torch.func.grad(loss)(torch.zeros(2, 2)), torch.tensor([[0.25, -0.25], [0, 0]]))


def test_a_wheel_for_another_torch_says_so(tmp_path):
    shutil.copytree(ROOT / "python/heddle", tmp_path / "heddle")
    (tmp_path / "heddle/prefix").mkdir()
    (tmp_path / "heddle/prefix/torch-version").write_text("2.0.1+cpu")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", "import heddle"], env=environment, capture_output=True, text=True)
    assert f"built for torch 2.0.1+cpu, but this is torch {torch.__version__}" in done.stderr
