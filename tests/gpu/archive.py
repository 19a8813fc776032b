"""Carries a build to a machine that has a GPU and the same LibTorch, but perhaps no compiler or other libraries."""

import lzma
import re
import subprocess
import sys
import tarfile
from pathlib import Path

LIST = "tests/gpu_programs.txt"
PYTHON_TESTS_NEED = ("libheddle.so", "heddle-finetune", "heddle-predict", "tests/model_probe")


def test_programs(build: Path) -> list[Path]:
    if not (build / LIST).exists():
        sys.exit(f"heddle: {build} holds no build with tests; set HEDDLE_BUILD_DIR, or name an archive with --from")
    return [build / "tests" / name for name in (build / LIST).read_text().split()]


def libraries_of(file: Path) -> dict[str, Path]:
    listing = subprocess.run(["ldd", file], capture_output=True, text=True).stdout
    return {name: Path(path) for name, path in re.findall(r"(\S+) => (/.*) \(0x", listing)}


def libraries_to_carry(files: list[Path]) -> dict[str, Path]:
    """The other machine has LibTorch, and so whatever LibTorch needs, but no other library that the files load."""
    libraries = {name: path for file in files for name, path in libraries_of(file).items()}
    torch = libraries.pop("libtorch.so", None)
    present = libraries_of(torch or Path(sys.executable))
    return {name: path for name, path in libraries.items() if name not in present}


def pack(build: Path, target: Path, scratch: Path) -> None:
    wanted = [*test_programs(build), *(build / name for name in PYTHON_TESTS_NEED)]
    for file in wanted:
        if not file.exists():
            print(f"heddle: {file} is not built, so the archive goes without it", file=sys.stderr)
    files = {str(file.relative_to(build)): file for file in wanted if file.exists()}
    files |= libraries_to_carry([*files.values()])

    # Each test program holds the kernels. A dictionary that reaches back to the program before stores them once.
    reach = max([1 << 20, *(2 * file.stat().st_size for file in files.values())])
    setting = {"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": min(reach, 1 << 28)}
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        lzma.open(target, "wb", filters=[setting]) as stream,
        tarfile.open(fileobj=stream, mode="w", dereference=True) as tar,
    ):
        for name, file in files.items():
            subprocess.run(["strip", "-o", scratch / "stripped", file], check=True)
            tar.add(scratch / "stripped", name)
        tar.add(build / LIST, LIST)
        if (build / "share").exists():  # It holds the Python with which heddle-finetune prepares data.
            tar.add(build / "share", "share", filter=lambda entry: None if "__pycache__" in entry.name else entry)
    print(f"{target} takes {target.stat().st_size / 1e6:.1f} MB, and holds {', '.join(files)}")


def unpack(file: Path, folder: Path) -> Path:
    """Uses `tar`, since `tarfile` cannot keep an archive inside the folder before Python 3.11.4."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        subprocess.run(
            ["tar", "-x", "--no-same-owner"], cwd=folder, input=lzma.decompress(file.read_bytes()), check=True
        )
    except (OSError, lzma.LZMAError, subprocess.CalledProcessError) as error:
        sys.exit(f"heddle: cannot unpack {file}: {error}")
    return folder
