"""Finds and loads the library, and starts the programs. They lie in the wheel, or in a checkout's build folder."""

import os
import sys
from pathlib import Path
from typing import NoReturn

import torch

PREFIX = Path(__file__).with_name("prefix")
CHECKOUT = Path(__file__).parents[2]
CONFIGS = PREFIX / "share/heddle/configs" if PREFIX.exists() else CHECKOUT / "configs"


def load() -> None:
    if PREFIX.exists():
        library = PREFIX / "lib/libheddle.so"
        if (built_for := (PREFIX / "torch-version").read_text()) != torch.__version__:
            raise ImportError(
                f"heddle was built for torch {built_for}, but this is torch {torch.__version__}. Install that torch, "
                "or build heddle again: pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps, "
                "with its checkout or git URL"
            )
    else:
        library = Path(os.environ.get("HEDDLE_BUILD_DIR", CHECKOUT / "build"), "libheddle.so")
        if not library.exists():
            raise ImportError(f"there is no {library}; run scripts/test, or pip install --no-build-isolation .")
    torch.ops.load_library(library)


def run_program() -> NoReturn:
    """Becomes the program that this script is named after, with this environment's python3 and torch."""
    for variable, folder in [
        ("PATH", Path(sys.executable).parent),
        ("LD_LIBRARY_PATH", Path(torch.__file__).with_name("lib")),
    ]:
        os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))
    os.execv(PREFIX / "bin" / Path(sys.argv[0]).name, sys.argv)
