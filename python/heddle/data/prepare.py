"""Fetches a run's pretrained model and prepares its data, once, and prints the folder that holds the result.

heddle-finetune runs this file, with the resolved config as JSON on stdin. The folder has the files of `tokens.py` or
`pixels.py`, and `model`, a link to the pretrained model's files.
"""

import contextlib
import json
import sys
from pathlib import Path

if __name__ == "__main__":
    # The package need not be installed, and no other `heddle` may stand in for it.
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from heddle.data import Config, source
from heddle.data.cache import cached
from heddle.data.hub import fetch, local_model
from heddle.data.messages import BadInputError, report_missing, say, show_warnings
from heddle.data.pixels import write_pixels
from heddle.data.tokenizer import pretrained_tokenizer, require_tokenizers
from heddle.data.tokens import write_tokens


def prepare_tokens(config: Config) -> Path:
    name = config["model"]["pretrained"]

    def fill(folder: Path) -> None:
        if config["data"].get("tokenizer") != "bytes":
            require_tokenizers()
        tokenizer = None
        if name is not None:
            (folder / "model").symlink_to(fetch(name))
            tokenizer = pretrained_tokenizer(folder / "model")
        write_tokens(config, tokenizer, folder)

    local = (local_model(name or "") / "tokenizer.json").resolve()
    tokenizer_key = (local, local.read_bytes()) if name and local.exists() else name
    return cached((tokenizer_key, config["model"].get("vocab_size"), source.fingerprint(config)), fill)


def prepare_images(config: Config) -> Path:
    name = config["model"]["pretrained"]
    if name is not None and not Path(name).is_dir():
        raise BadInputError(f"model.pretrained: '{name}' is not the folder of an earlier run")
    return cached(source.fingerprint(config), lambda folder: write_pixels(config, folder))


def prepare(config: Config) -> Path:
    folder = prepare_images(config) if config["task"] == "autoencoder" else prepare_tokens(config)
    show_warnings(folder)
    return folder


def main() -> int:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            prepared = prepare(json.load(sys.stdin))
    except (BadInputError, OSError) as fault:
        say(str(fault))
        return 1
    except ModuleNotFoundError as missing:
        return report_missing(missing)
    print(prepared)
    return 0


if __name__ == "__main__":
    sys.exit(main())
