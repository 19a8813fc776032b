"""The project's layout: each folder includes only those below it, and keeps what is private in subfolders."""

import os
import re
from pathlib import Path

import pytest

from conftest import ROOT

LIBRARY = ["cuda", "core", "backends", "autograd", "modules", "training"]
# The folders that are written as a user's code is, with the installed headers alone.
USERS = ["models", "examples"]
LAYERS = LIBRARY + USERS
SOURCES = (".h", ".cpp", ".cu", ".cuh")


def includes(file):
    return re.findall(r'^\s*#\s*include\s*[<"](.*?)[>"]', file.read_text(), re.MULTILINE)


PUBLIC = ["heddle/heddle.h", *includes(ROOT / "heddle.h")]


def is_allowed(layer, header):
    parts = header.split("/")
    if parts[0] == "heddle" and layer in USERS:
        return header in PUBLIC or parts[1] in USERS[: USERS.index(layer) + 1]
    if parts[0] == "heddle":
        return parts[1] in LIBRARY[: LIBRARY.index(layer) + 1]
    if layer == "cuda":
        return parts[0] not in ("ATen", "c10", "torch", "..")
    return parts[0] != ".." and not (layer == "core" and "cuda" in header.lower())


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_includes_only_what_it_may(layer):
    files = [file for file in (ROOT / layer).rglob("*") if file.suffix in SOURCES]
    assert files
    assert [(file.name, header) for file in files for header in includes(file) if not is_allowed(layer, header)] == []


def test_public_headers_include_no_private_one():
    used = {name for header in PUBLIC for name in includes(ROOT / header.removeprefix("heddle/"))}
    assert {name for name in used if name.startswith("heddle/")} <= set(PUBLIC)


@pytest.mark.parametrize("layer", LIBRARY)
def test_the_top_of_a_library_folder_holds_installed_headers_and_their_sources(layer):
    installed = [Path(header) for header in PUBLIC if header.startswith(f"heddle/{layer}/")]
    assert [header for header in installed if header.parent.name != layer] == []
    # A source is named after its header, as block_pattern_yaml.cpp is after block_pattern.h.
    allowed = "|".join(rf"{header.stem}(\.h|(_\w+)?\.cpp)" for header in installed)
    files = [file.name for file in (ROOT / layer).iterdir() if file.is_file()]
    assert [name for name in files if not re.fullmatch(allowed, name)] == []


def test_scripts_holds_shell_entry_points_alone():
    for file in (ROOT / "scripts").iterdir():
        if file.is_file() and file.name != "setup.sh":  # The others source that one.
            assert file.read_text().startswith("#!/usr/bin/env bash\n") and os.access(file, os.X_OK), file.name
