"""Every release's interface and saved runs, as tests/release/record.py wrote them down, still hold."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import yaml

from conftest import ROOT
from tiny_runs import lines_of

RELEASES = [file.parent for file in sorted(ROOT.glob("tests/release/*/interface.json"))]
RUNS = [
    pytest.param(release, name, id=f"{release.name}-{name}")
    for release in RELEASES
    for name in json.loads((release / "resumed.json").read_text())
]


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def interface(release):
    return json.loads((release / "interface.json").read_text())


@pytest.fixture
def runs(release, tmp_path):
    """The sources have the time that they had when their data was prepared."""
    folder = shutil.copytree(release / "runs", tmp_path / "runs", symlinks=True)
    for file in folder.iterdir():
        os.utime(file, (0, 0))
    return folder


@pytest.fixture
def call(tmp_path, offline):
    def run(*command, status=0, folder=tmp_path):
        done = subprocess.run(command, cwd=folder, env=offline, capture_output=True, text=True, errors="replace")
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    return run


def recorded_part(now, recorded):
    """A map may have gained keys, which are left out here."""
    if not isinstance(now, dict) or not isinstance(recorded, dict):
        return now
    return {key: recorded_part(now[key], recorded[key]) for key in recorded if key in now}


def reached_from(root, header):
    """The header and those of Heddle that it brings in, each after the ones that it includes."""
    included = re.findall(r"^#include <heddle/(.*?)>", (root / header).read_text(), re.MULTILINE)
    return [*dict.fromkeys([*(inner for name in included for inner in reached_from(root, name)), header])]


def test_each_installed_header_compiles_alone(prefix, call, tmp_path):
    """One compilation checks all. It reads other libraries' headers once, and Heddle's once for each header, into a
    namespace of that header's own."""
    root = prefix / "include/heddle"
    headers = [*reached_from(root, "heddle.h"), *reached_from(root, "models/causal_lm.h")]
    texts = {header: (root / header).read_text() for header in headers}
    lines = [*dict.fromkeys(re.findall(r"^#include <(?!heddle/).*>", "\n".join(texts.values()), re.MULTILINE))]
    for number, header in enumerate(texts):
        lines.append(f"#define heddle heddle_{number}")
        for part in reached_from(root, header):
            lines += [f'#line 1 "{part}, from {header}"', re.sub(r"#include .*|#pragma once", "", texts[part])]
        lines.append("#undef heddle")
    (tmp_path / "headers.cpp").write_text("\n".join(lines))
    include = Path(torch.__file__).parent / "include"
    folders = ["-isystem", include, "-isystem", include / "torch/csrc/api/include"]
    call(os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", *folders, "headers.cpp")


def test_the_library_exports_only_what_the_headers_declare(build, call):
    code = re.sub("//.*", "", "\n".join((ROOT / header).read_text() for header in reached_from(ROOT, "heddle.h")))
    words = set(re.findall(r"\w+", code))

    def is_public(symbol):
        """A mangled name spells heddle::yaml::Node as N6heddle4yaml4Node."""
        found = re.match(r"_Z(?:T[ISVT]|T[hv][n\d_]+)?NK?6heddle(.*)", symbol)
        rest = found[1] if found else ""
        while length := re.match(r"\d+", rest):
            end = length.end() + int(length[0])
            if rest[length.end() : end] not in words:
                return False
            rest = rest[end:]
        return bool(found)

    symbols = call("nm", "--dynamic", "--defined-only", "--format=just-symbols", build / "libheddle.so").split()
    # LibTorch defines this variable in a header, and every library that reads it must share it.
    symbols = [symbol for symbol in symbols if symbol != "_ZZN3c104cuda13warning_stateEvE14warning_state_"]
    assert len(symbols) > 100 and [symbol for symbol in symbols if not is_public(symbol)] == []
    assert re.search(r"SONAME +libheddle\.so\.\d", call("objdump", "--private-headers", build / "libheddle.so"))


def test_schemas_gain_only_keywords_with_defaults_at_their_ends(interface, heddle):
    def described(arguments):
        """An int that has become a SymInt has the same type here, as it has for its callers."""
        return [
            (one.name, str(one.type), one.kwarg_only, one.has_default_value(), one.default_value) for one in arguments
        ]

    for released in map(torch._C.parse_schema, interface["schemas"]):
        now = getattr(heddle, released.name.removeprefix("heddle::")).default._schema
        count = len(released.arguments)
        assert described(now.arguments[:count]) == described(released.arguments), released.name
        assert described(now.returns) == described(released.returns), released.name
        assert all(one.kwarg_only and one.has_default_value() for one in now.arguments[count:]), released.name


def test_run_configs_keep_their_keys_and_defaults(interface, build, call, runs):
    for given, printed in interface["configs"].items():
        recorded = yaml.safe_load(printed)
        if "unfetched" in given:  # The releases guessed that model's keys.
            recorded["model"] = {"pretrained": recorded["model"]["pretrained"]}
        for text in (given, printed):
            (runs / "config.yaml").write_text(text)
            now = yaml.safe_load(call(build / "heddle-finetune", "config.yaml", "--print-config", folder=runs))
            expected = recorded
            if text == given:  # The changelog has the upgrade step for this default.
                expected = recorded | {"train": recorded["train"] | {"activation_checkpointing": "auto"}}
            assert recorded_part(now, expected) == expected


@pytest.mark.parametrize("data", ["both", "prepared alone", "source alone"])
@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_run_resumes_and_takes_the_steps_that_its_release_took(release, build, call, runs, name, data):
    settings = ["train.resume=true", "train.steps=8"]
    if data == "prepared alone":
        (runs / yaml.safe_load((runs / name / "config.yaml").read_text())["data"]["path"]).rename(runs / "moved")
    if data == "source alone":
        shutil.rmtree(runs / "prepared")
        settings.append("data.prepared=null")
    assert "Resuming from" in call(build / "heddle-finetune", f"{name}/config.yaml", *settings, folder=runs)
    recorded = json.loads((release / "resumed.json").read_text())[name]
    for now, step in zip(lines_of(runs / name / "metrics.jsonl"), recorded, strict=True):
        assert recorded_part(now, step) == pytest.approx(step, rel=1e-4)


@pytest.mark.parametrize("inside", ["", "/model"])
@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_run_serves_as_a_pretrained_model(build, call, runs, name, inside):
    saved = yaml.safe_load((runs / name / "config.yaml").read_text())
    data = {key: value for key, value in saved["data"].items() if key not in ("prepared", "tokenizer")}
    train = saved["train"] | {"steps": 1, "output_dir": "next"}
    config = {"task": saved["task"], "model": {"pretrained": name + inside}, "data": data, "train": train}
    (runs / "next.yaml").write_text(yaml.safe_dump(config))
    # Windows of plain text now start with this tokenizer's BOS, so only the release's own data has the same loss.
    same_windows = [f"data.prepared={saved['data']['prepared']}"] if name == "lora" else []
    call(build / "heddle-finetune", "next.yaml", *same_windows, folder=runs)
    before, last = lines_of(runs / "next/held_out.jsonl")[0], lines_of(runs / name / "held_out.jsonl")[-1]
    assert before["loss"] == pytest.approx(last["loss"], rel=1e-4)


@pytest.mark.parametrize("release", RELEASES[-1:], ids=["latest"])
def test_the_programs_keep_their_arguments(build, call, runs, tmp_path):
    finetune, draw = build / "heddle-finetune", build / "heddle-draw-layout"
    for program in (finetune, draw):
        assert "CONFIG" in call(program, "-h") and "CONFIG" in call(program, "--help")
        call(program, status=2)
    assert "steps: 7\n" in call(finetune, "--print-config", "bytes/config.yaml", "train.steps=7", folder=runs)
    [prepared] = call(finetune, "bytes/config.yaml", "--prepare-only", folder=runs).splitlines()
    assert prepared.startswith("data.prepared=") and Path(prepared.partition("=")[2]).is_dir()

    (tmp_path / "sparse.yaml").write_text("pattern: {type: dense}")
    drawn = call(draw, "sparse.yaml", "layout.svg", "length=128", "heads=2", "block_size=32")
    assert "100.0% of 4 by 4 blocks" in drawn and (tmp_path / "layout.svg").exists()


def test_the_scripts_keep_their_names_and_flags(interface, call, finetune):
    assert [name for name in interface["scripts"] if not os.access(ROOT / "scripts" / name, os.X_OK)] == []
    for name, flags in interface["flags"].items():
        usage = call(ROOT / name, "--help")
        assert set(flags) <= set(re.findall(r"--[a-z-]+", usage)), name
    for ranks in (["--gpus", "2"], ["--gpus=2"]):
        assert "steps: 7\n" in finetune("train.steps=7", *ranks, "--print-config").stdout


def test_cmake_keeps_its_settings_targets_and_installed_files(interface, build, prefix, call):
    settings = set(re.findall(r"^(\w+):", call("cmake", "-L", "-N", build), re.MULTILINE))
    assert {"HEDDLE_BUILD_EXAMPLES", "HEDDLE_BUILD_TESTS", "HEDDLE_CUDA_ARCHS", "HEDDLE_WERROR"} <= settings
    call("cmake", "--build", build, "--target", "heddle", "heddle-finetune", "heddle-draw-layout")
    files = ["bin/heddle-finetune", "bin/heddle-draw-layout", "lib*/libheddle.so", *interface["installed_configs"]]
    assert [file for file in files if not any(prefix.glob(file))] == []
    [exported] = prefix.glob("lib*/cmake/heddle/heddle-targets.cmake")
    assert "add_library(heddle::heddle " in exported.read_text()
