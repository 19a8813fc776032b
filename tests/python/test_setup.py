"""Setting up on the machines that people have. Stand-ins take the place of their tools, and nothing is downloaded."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from conftest import ROOT

TORCH = Path(torch.__file__).parent
needs_cuda_wheel = pytest.mark.skipif(torch.version.cuda is None, reason="this torch is built for the CPU alone")


def run(*command, status=0, **variables):
    """Returns what the command prints, on one line, since CMake wraps its messages."""
    own = ("HEDDLE_CUDA_ARCHS", "CUDACXX", "CUDA_HOME", "CUDA_PATH", "LD_LIBRARY_PATH", "CMAKE_PREFIX_PATH")
    environment = {name: value for name, value in os.environ.items() if name not in own} | variables
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == status, done.stdout
    return " ".join(done.stdout.split())


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder


def machine(folder, toolkit, driver, capability="8.6", compiler_error=""):
    """Returns the variables under which these stand for the machine's nvcc and nvidia-smi."""
    nvcc = f"""case $1 in --version) echo 'Cuda compilation tools, release {toolkit}, V{toolkit}.1';;
               --list-gpu-code) echo sm_80 sm_86 sm_90;; *) echo '{compiler_error}' >&2;; esac"""
    smi = f"[ $# -gt 0 ] && echo {capability} || echo '| Driver Version: 550.54  CUDA Version: {driver}  |'"
    tools = write(folder / "tools", {"nvcc": f"#!/bin/sh\n{nvcc}\n", "nvidia-smi": f"#!/bin/sh\n{smi}\n"})
    return {"PATH": f"{tools}:{os.environ['PATH']}", "CUDA_HOME": str(tools)}


def configure(source, build, *settings, torch_folder=TORCH, **options):
    common = ("-G", "Ninja", f"-DCMAKE_PREFIX_PATH={torch_folder}", "-DHEDDLE_BUILD_TESTS=OFF")
    return run("cmake", "-S", source, "-B", build, *common, *settings, **options)


def test_the_installed_programs_start(prefix):
    for program in ("heddle-finetune", "heddle-draw-layout"):
        assert "CONFIG" in run(prefix / "bin" / program, "--help")


def test_installed_files_find_a_torch_that_lies_inside_the_project(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build*", "runs", "tests", "docs")
    project = shutil.copytree(ROOT, tmp_path / "heddle", ignore=ignored)
    (project / ".venv").mkdir()
    (project / ".venv/torch").symlink_to(TORCH)
    configure(project, project / "build", "-DHEDDLE_CUDA_ARCHS=none", torch_folder=project / ".venv/torch")
    scripts = "".join(file.read_text() for file in (project / "build").rglob("cmake_install.cmake"))
    paths = [path.split(":") for path in re.findall(r'NEW_RPATH "(.*)"', scripts)]
    assert len(paths) >= 3 and all(str(project / ".venv/torch/lib") in path for path in paths)


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        ("toolkit TOOLKIT 12.6 TORCH_CUDA 12 ARCHS 86 90 KNOWN_ARCHS 80 86 90", ""),
        ("toolkit TOOLKIT 12.10 TORCH_CUDA 12 ARCHS 80 KNOWN_ARCHS 80", ""),
        ("toolkit TOOLKIT 13.1 TORCH_CUDA 13 ARCHS 120 KNOWN_ARCHS 80 120", ""),
        ("toolkit TOOLKIT 12.4 TORCH_CUDA 12 ARCHS 80 KNOWN_ARCHS 80", "need 12.6 or later. Install the toolkit"),
        ("toolkit TOOLKIT 13.0 TORCH_CUDA 12 ARCHS 80 KNOWN_ARCHS 80", "LibTorch for CUDA 13, or a toolkit of CUDA 12"),
        ("toolkit TOOLKIT 12.8 TORCH_CUDA 13 ARCHS 80 KNOWN_ARCHS 80", "LibTorch for CUDA 12, or a toolkit of CUDA 13"),
        ("toolkit TOOLKIT 12.6 TORCH_CUDA 12 ARCHS 90 120 KNOWN_ARCHS 90", "capability 120. Install a later toolkit"),
        ("driver DRIVER_CUDA 12.2 TORCH_CUDA 12", ""),
        ("driver DRIVER_CUDA 13.0 TORCH_CUDA 12", ""),
        ("driver TORCH_CUDA 13", ""),
        ("driver DRIVER_CUDA 12.8 TORCH_CUDA 13", "needs 580), or install a LibTorch and a toolkit for CUDA 12"),
        ("driver DRIVER_CUDA 11.4 TORCH_CUDA 12", "Update the driver"),
        ("nccl HEADER 2.28 TORCH_NCCL 2.28", ""),
        ("nccl HEADER 2.30 TORCH_NCCL 2.28", ""),
        ("nccl HEADER 2.9 TORCH_NCCL 2.28", "NCCL 2.28's nccl.h in HEDDLE_NCCL_INCLUDE_DIR"),
        ("nccl TORCH_NCCL 2.28", "nccl.h was not found"),
        ("nccl HEADER 2.28 TORCH_NCCL 0.0", "LibTorch has no NCCL"),
    ],
)
def test_versions_that_do_not_go_together_are_named_with_the_remedy(tmp_path, call, fault):
    kind, _, versions = call.partition(" ")
    script = (
        f'include("{ROOT}/cmake/Compatibility.cmake")\nheddle_{kind}_fault(fault {versions})\nmessage("${{fault}}")'
    )
    printed = run("cmake", "-P", write(tmp_path, {"decide.cmake": script}) / "decide.cmake")
    assert fault in printed if fault else printed == ""


@needs_cuda_wheel
def test_a_machine_whose_toolkit_does_not_suit_builds_the_rest_and_is_told_why(tmp_path):
    major = int(torch.version.cuda.split(".")[0])
    other = machine(tmp_path, toolkit="12.8" if major == 13 else "13.0", driver=f"{major - 1}.4")
    printed = configure(ROOT, tmp_path / "build", **other)
    assert "building the CPU backends alone" in printed and f"or a toolkit of CUDA {major}" in printed
    assert f"the driver runs CUDA up to {major - 1}.4" in printed
    assert "LibTorch is built for" in configure(ROOT, tmp_path / "build", "-DHEDDLE_CUDA_ARCHS=86", status=1, **other)

    error = "error: #error -- unsupported GNU version! gcc versions later than 13 are not supported! The nvcc flag"
    picky = machine(tmp_path, toolkit=f"{major}.6", driver=f"{major}.6", compiler_error=error)
    printed = configure(ROOT, tmp_path / "build", "-DHEDDLE_CUDA_ARCHS=", **picky)
    assert "later than 13 are not supported). Name an older one in CUDAHOSTCXX" in printed and "driver" not in printed


@needs_cuda_wheel
def test_an_older_nccl_header_than_libtorchs_is_not_compiled_with(tmp_path):
    lines = ["project(probe CXX)", "set(CMAKE_CXX_STANDARD 20)"]
    lines += [f'include("{ROOT}/cmake/{name}.cmake")' for name in ("LibTorch", "Compatibility", "Nccl")]
    project = "\n".join(["cmake_minimum_required(VERSION 3.25)", *lines, 'message("with NCCL: ${with_nccl}.")'])
    write(tmp_path, {"CMakeLists.txt": project, "old/nccl.h": "#define NCCL_MAJOR 2\n#define NCCL_MINOR 18\n"})
    assert "with NCCL: ON." in configure(tmp_path, tmp_path / "build")
    printed = configure(tmp_path, tmp_path / "build", f"-DHEDDLE_NCCL_INCLUDE_DIR={tmp_path}/old")
    own = "{}.{}".format(*torch.cuda.nccl.version())
    assert f"nccl.h is of NCCL 2.18, and LibTorch is built with {own}." in printed and "with NCCL: ." in printed


@pytest.mark.parametrize(
    ("toolkit", "driver", "capability", "variant"),
    [
        ("13.0", "13.0", "9.0", None),
        ("", "", "", None),
        ("", "13.0", "8.6", None),
        ("12.0", "13.0", "8.6", None),
        ("12.6", "13.0", "8.6", "cu126"),
        ("12.9", "13.0", "8.6", "cu128"),
        ("12.6", "", "", "cu126"),
        ("", "12.2", "8.0", "cu126"),
        ("13.0", "12.8", "9.0", "cu128"),
        ("", "12.8", "12.0", "cu128"),
        ("", "13.0", "7.0", "cu126"),
    ],
)
def test_the_scripts_install_the_torch_that_suits_the_machine(tmp_path, toolkit, driver, capability, variant):
    script = f'set -euo pipefail; source "{ROOT}/scripts/setup.sh"; pip_install() {{ echo "$@"; }}; install_torch'
    installed = run("bash", "-c", script, **machine(tmp_path, toolkit, driver, capability))
    assert re.fullmatch(rf"torch==\S+ --index-url \S+/{variant}" if variant else r"torch==\S+", installed)


def test_a_fetched_yaml_cpp_leaves_no_trace_in_a_parent_project(tmp_path):
    # The stand-in has the options and the targets that yaml-cpp's own project adds.
    theirs = """cmake_minimum_required(VERSION 3.4)
        project(YAML_CPP CXX)
        option(YAML_CPP_BUILD_TOOLS "" ON)
        add_library(yaml-cpp src/parse.cpp)
        add_custom_target(format)
        add_custom_target(uninstall)"""
    parent = f"""cmake_minimum_required(VERSION 3.25)
        project(parent CXX)
        add_custom_target(format)
        add_subdirectory("{ROOT}" heddle)
        add_custom_target(uninstall)
        add_library(yaml-cpp INTERFACE)
        add_executable(train train.cpp)
        target_link_libraries(train PRIVATE heddle::heddle heddle::torch)"""
    write(
        tmp_path, {"yaml/CMakeLists.txt": theirs, "yaml/src/parse.cpp": "", "CMakeLists.txt": parent, "train.cpp": ""}
    )
    fetched = ("-DCMAKE_DISABLE_FIND_PACKAGE_yaml-cpp=ON", f"-DFETCHCONTENT_SOURCE_DIR_YAML-CPP={tmp_path}/yaml")
    configure(
        tmp_path, tmp_path / "build", "-DHEDDLE_CUDA_ARCHS=none", "-DFETCHCONTENT_FULLY_DISCONNECTED=ON", *fetched
    )
    assert "yaml/src/parse.cpp" in (tmp_path / "build/build.ninja").read_text()
    assert not re.search("^YAML_", (tmp_path / "build/CMakeCache.txt").read_text(), re.MULTILINE)


def test_the_installed_package_refuses_a_libtorch_for_another_cuda(build, prefix, tmp_path):
    if not (build / "libheddle_kernels.a").exists():
        pytest.skip("this build has no kernels")
    without_cuda = tmp_path / "torch"
    shutil.copytree(TORCH / "share/cmake/Torch", without_cuda / "share/cmake/Torch")
    project = "cmake_minimum_required(VERSION 3.25)\nproject(user NONE)\nfind_package(heddle REQUIRED)"
    write(tmp_path, {"CMakeLists.txt": project})
    printed = configure(tmp_path, tmp_path / "build", status=1, torch_folder=f"{without_cuda};{prefix}")
    assert "Heddle's kernels need a LibTorch for CUDA" in printed
