"""An installed header compiles as the first line of a program. HEDDLE_ALL_HEADERS=1 checks all, which takes minutes."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch

from conftest import ROOT

TORCH = Path(torch.__file__).with_name("include")


def text_of(header):
    return (ROOT / header.removeprefix("heddle/")).read_text()


def includes_of(header):
    """Returns all that one of Heddle's headers includes, itself or through Heddle's others."""
    direct = re.findall(r"^#include <(.*)>", text_of(header), re.MULTILINE)
    return set(direct).union(*(includes_of(one) for one in direct if one.startswith("heddle/")))


def may_lack_an_operator(header):
    """Whether a header has inline code on tensors, without the headers of LibTorch that bring all of ATen."""
    has_code = re.search(r"Tensor.*\) (const )?\{\s+return", text_of(header))
    return has_code and not any(one.startswith(("torch/nn/", "torch/optim/")) for one in includes_of(header))


INSTALLED = sorted(one for one in includes_of("heddle/heddle.h") if one.startswith("heddle/"))
CHECKED = [one for one in INSTALLED if os.environ.get("HEDDLE_ALL_HEADERS") or may_lack_an_operator(one)]


@pytest.mark.parametrize("header", CHECKED)
def test_a_header_stands_alone(build, header):
    folders = ["-I", build / "include", "-isystem", TORCH, "-isystem", TORCH / "torch/csrc/api/include"]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-Wall", "-Werror", *folders, "-fsyntax-only", "-xc++", "-"]
    done = subprocess.run(command, input=f"#include <{header}>\n", text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
