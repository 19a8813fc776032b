"""Fetches a run's pretrained model and prepares its data, once, and prints the folder that holds the result.

heddle-finetune runs this file, with the resolved config as JSON on stdin. The folder has the files of `tokens.py` or
`pixels.py`, the tokenizer that made them, and `model`, a link to the pretrained model's files, or a copy of
those beside `model.config`. The request may have three keys beside the config's:

- `provenance` says what the data is made from. It is saved as `source.json`, and only heddle-finetune reads it.
- `resumed_tokenizer` is the text of the tokenizer.json with which a run resumes, in place of training one.
- `config_only` asks for a folder whose `model` has the pretrained model's config.json alone.

A request with the one key `predict` asks for a trained model's input instead, which `prediction.py` describes.
One with the key `compare_tokenizers` names the folders `adapter` and `base`, and fails if their tokenizers differ.

A model on the hub comes without its weights, so that a run which cannot start costs no long download. The folder then
has the file `weights_wanted`, until a request with the one key `weights_for` names it.

When a package is missing and HEDDLE_INSTALLER names a command, that command installs it, and this file starts again.
Its arguments are the packages that have been installed in that way.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import types
from collections.abc import Callable
from pathlib import Path

if __name__ == "__main__":
    # An empty module stands for the package, which need not be installed, and whose own start would load torch.
    sys.modules["heddle"] = types.ModuleType("heddle")
    sys.modules["heddle"].__path__ = [str(Path(__file__).resolve().parents[1])]

from heddle.data import Config, source
from heddle.data.adapter import require_same_tokenizer
from heddle.data.cache import cached, folder_for
from heddle.data.hub import fetch, fetch_config, fetch_weights, local_model, text_files_in
from heddle.data.messages import UNREACHABLE, BadInputError, package_of, report_missing, say, show_warnings
from heddle.data.pixels import write_pixels
from heddle.data.prediction import write_input
from heddle.data.tokenizer import pretrained_tokenizer, read_tokenizer, require_tokenizers
from heddle.data.tokens import write_tokens


def cached_with_provenance(config: Config, key: object, fill: Callable[[Path], None]) -> Path:
    def fill_and_record(folder: Path) -> None:
        fill(folder)
        if "provenance" in config:
            (folder / "source.json").write_text(json.dumps(config["provenance"]))

    return cached(key, fill_and_record)


def data_key(config: Config) -> object:
    """The key has the sizes and the times of the data's files, so that none of them is read."""
    return config.get("provenance"), source.fingerprint(config)


def files_of(config_file: Path) -> dict[str, bytes]:
    """The files of a model on disk that tokenizing depends on, under the names that a model's folder gives them."""
    files = {"config.json": config_file} | {
        name: config_file.parent / name for name in text_files_in(config_file.parent)
    }
    return {name: file.read_bytes() for name, file in files.items() if file.exists()}


def pretrained_key(name: str | None) -> object:
    """A model on disk may be replaced under its name, so its key holds the files that tokenizing depends on."""
    if name is None or not local_model(name).is_dir():
        return name
    folder = local_model(name).resolve()
    return folder, files_of(folder / "config.json")


def fresh_model_files(config: Config) -> dict[str, bytes]:
    """The files beside `model.config`, if the run takes its tokenizer from there."""
    path = config["model"].get("config")
    if path is None or not (config["task"] == "classification" or config["data"]["tokenizer"] == "pretrained"):
        return {}
    files = files_of(Path(path))
    if "config.json" not in files:
        raise BadInputError(f"model.config: there is no file {path}")
    if "tokenizer.json" not in files:
        other = "" if config["task"] == "classification" else ", or set data.tokenizer to bytes or bpe"
        raise BadInputError(f"model.config: there is no tokenizer.json beside {path}; put the model's there{other}")
    return files


def prepare_tokens(config: Config) -> Path:
    name, resumed = config["model"]["pretrained"], config.get("resumed_tokenizer", "").encode()
    reads_bytes = config["data"].get("tokenizer") == "bytes"
    fresh_files = fresh_model_files(config)

    def fill(folder: Path) -> None:
        tokenizer, model = None, folder / "model"
        if not reads_bytes:
            require_tokenizers()
        if name is not None:
            is_local = local_model(name).is_dir()
            model.symlink_to(fetch(name, with_tokenizer=not reads_bytes, with_weights=is_local))
            if not is_local:
                (folder / "weights_wanted").write_text(name)
        elif fresh_files:
            for file, content in fresh_files.items():
                (model / file).parent.mkdir(parents=True, exist_ok=True)
                (model / file).write_bytes(content)
        if model.exists() and not reads_bytes:
            tokenizer = pretrained_tokenizer(model)
            shutil.copyfile(model / "tokenizer.json", folder / "tokenizer.json")
        elif resumed:
            (folder / "tokenizer.json").write_bytes(resumed)
            tokenizer = read_tokenizer(folder / "tokenizer.json")
        write_tokens(config, tokenizer, folder)

    key = pretrained_key(name), fresh_files, config["model"].get("vocab_size"), data_key(config)
    # If the text has not changed, the data of the run's start has the resumed tokenizer already.
    at_start = folder_for(key) / "tokenizer.json"
    is_other = resumed and not (at_start.exists() and at_start.read_bytes() == resumed)
    return cached_with_provenance(config, (key, resumed) if is_other else key, fill)


def with_weights(folder: Path) -> Path:
    with contextlib.suppress(FileNotFoundError):  # The weights are there, or another rank has just fetched them.
        fetch_weights((folder / "weights_wanted").read_text(), (folder / "model").resolve())
        (folder / "weights_wanted").unlink()
    return folder


def prepare(config: Config) -> Path:
    if "weights_for" in config:
        return with_weights(Path(config["weights_for"]))
    if folders := config.get("compare_tokenizers"):
        return require_same_tokenizer(Path(folders["adapter"]), Path(folders["base"]))
    if "predict" in config:
        return write_input(config["predict"])
    name = config["model"]["pretrained"]
    if config["task"] == "autoencoder" and name is not None and not Path(name).is_dir():
        raise BadInputError(f"model.pretrained: '{name}' is not the folder of an earlier run")
    if config.get("config_only"):
        hub = os.environ.get("HF_ENDPOINT")
        return cached((hub, name), lambda folder: (folder / "model").symlink_to(fetch_config(name)))
    if config["task"] == "autoencoder":
        folder = cached_with_provenance(config, data_key(config), lambda draft: write_pixels(config, draft))
    else:
        folder = prepare_tokens(config)
    show_warnings(folder)
    return folder


def install_and_restart(missing: ModuleNotFoundError) -> int:
    """Returns an exit status only if that cannot be done."""
    package, installer = package_of(missing), os.environ.get("HEDDLE_INSTALLER")
    if not package or not installer or package in sys.argv[1:]:
        return report_missing(missing)
    if subprocess.run([installer, package], stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode != 0:
        report_missing(missing)
        return UNREACHABLE
    os.lseek(sys.stdin.fileno(), 0, os.SEEK_SET)
    # The installer may have made a new environment, whose python3 now comes first in the PATH.
    os.execvp("python3", ["python3", *sys.argv, package])


def main() -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback, and the next run clears up.
    try:
        with contextlib.redirect_stdout(sys.stderr):
            prepared = prepare(json.load(sys.stdin))
    except (BadInputError, OSError) as fault:
        say(str(fault))
        return 1
    except ModuleNotFoundError as missing:
        return install_and_restart(missing)
    print(prepared)
    return 0


if __name__ == "__main__":
    sys.exit(main())
