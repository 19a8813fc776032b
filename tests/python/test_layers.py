"""Each folder includes only those below it."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = ["cuda", "core", "backends", "autograd", "modules", "training", "models", "examples"]


def includes(file):
    return re.findall(r'^\s*#\s*include\s*[<"](.*?)[>"]', file.read_text(), re.MULTILINE)


def is_allowed(layer, header):
    parts = header.split("/")
    if layer in ("models", "examples") and parts[0] == "heddle":
        return parts[1] in (layer, "models", "heddle.h") or header in includes(ROOT / "heddle.h")
    if parts[0] == "heddle":
        return parts[1] in LAYERS[: LAYERS.index(layer) + 1]
    if layer == "cuda":
        return parts[0] not in ("ATen", "c10", "torch", "..")
    return parts[0] != ".." and not (layer == "core" and "cuda" in header.lower())


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_includes_only_what_it_may(layer):
    files = [file for file in (ROOT / layer).rglob("*") if file.suffix in (".h", ".cpp", ".cu", ".cuh")]
    assert files
    assert [(file.name, header) for file in files for header in includes(file) if not is_allowed(layer, header)] == []


def test_public_headers_include_no_private_one():
    public = includes(ROOT / "heddle.h")
    used = {name for header in public for name in includes(ROOT / header.removeprefix("heddle/"))}
    assert {name for name in used if name.startswith("heddle/")} <= set(public)
