"""Fetches a run's pretrained model and prepares its data, once, and prints the folder that holds the result.

heddle-finetune runs it, with the resolved config as JSON on stdin. For text the folder has `tokens.bin` (int32), and
`model`, a link to the pretrained model's files. Language modelling adds `pieces.json`, each token's bytes.
Classification adds `lengths.bin`, `labels.bin`, `classes.json` and `openings.json`. For images it has `pixels.bin`
(RGB bytes) and `sizes.json`.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import importlib.metadata
import json
import os
import shutil
import sys
import tempfile
from array import array
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import builtin_data
import user_images
from user_data import BadInputError, Example, read_examples, read_text

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Config = dict[str, Any]

# Exit statuses that scripts/finetune acts on.
UNREACHABLE = 3
LACKS_PACKAGES = 4


def local_model(name: str) -> Path:
    """An earlier run's folder stands for its model."""
    is_run = not Path(name, "config.json").exists() and Path(name, "model").exists()
    return Path(name, "model") if is_run else Path(name)


def fetch(name: str) -> Path:
    """The folder of a model on disk or on the Hugging Face hub."""
    folder = local_model(name)
    if not folder.is_dir():
        from huggingface_hub import errors, snapshot_download

        try:
            wanted = ["config.json", "model*.safetensors*", "tokenizer*.json", "special_tokens_map.json"]
            folder = Path(snapshot_download(name, allow_patterns=wanted))
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise BadInputError(f"model.pretrained: '{name}' is neither a folder nor a model on the hub") from error
        except Exception as error:  # the hub's client lets those of its HTTP library through
            print(f"heddle: cannot download {name} from the hub: {str(error).splitlines()[0]}", file=sys.stderr)
            sys.exit(UNREACHABLE)
    for needed in ("config.json", "tokenizer.json", "model.safetensors*"):
        if not any(folder.glob(needed)):
            raise BadInputError(f"model.pretrained: {name} has no {needed.rstrip('*')}")
    return folder.resolve()


def require_tokenizers() -> None:
    """Version 1.0 has another interface, which transformers does not take either."""
    if not importlib.metadata.version("tokenizers").startswith("0."):
        raise ModuleNotFoundError(name="tokenizers<1")


def pretrained_tokenizer(folder: Path) -> Tokenizer:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "model" / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def pieces_of(tokenizer: Tokenizer) -> list[list[int]]:
    """Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    byte_of = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
    tokens = (tokenizer.id_to_token(number) or "" for number in range(tokenizer.get_vocab_size()))
    return [[byte_of[c] for c in token] if byte_of.keys() >= set(token) else [*token.encode()] for token in tokens]


def write_integers(file: Path, rows: Iterable[Iterable[int]]) -> None:
    with file.open("wb") as stream:
        for row in rows:
            array("i", row).tofile(stream)


def prepare_text(config: Config, text: str, folder: Path) -> None:
    if config["data"]["tokenizer"] == "bytes":
        write_integers(folder / "tokens.bin", [iter(text.encode())])
        (folder / "pieces.json").write_text(json.dumps([[byte] for byte in range(256)]))
        return
    # Cut before line breaks, where no token spans the cut, so that the parts can be tokenized side by side.
    parts, start = [], 0
    while start < len(text):
        end = text.find("\n", start + 20_000)
        end = start + len(text[start:end].rstrip()) if end > 0 else len(text)
        end = end if end > start else start + 20_000
        parts.append(text[start:end])
        start = end
    if config["data"]["tokenizer"] == "bpe":
        from tokenizers import ByteLevelBPETokenizer

        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(parts, vocab_size=int(config["model"]["vocab_size"]), show_progress=False)
        tokenizer.save(str(folder / "tokenizer.json"))
    else:
        tokenizer = pretrained_tokenizer(folder)
    batches = (tokenizer.encode_batch(parts[i : i + 256], add_special_tokens=False) for i in range(0, len(parts), 256))
    write_integers(folder / "tokens.bin", (encoding.ids for batch in batches for encoding in batch))
    (folder / "pieces.json").write_text(json.dumps(pieces_of(tokenizer)))


def prepare_examples(config: Config, examples: list[Example], folder: Path) -> None:
    tokenizer = pretrained_tokenizer(folder)
    tokenizer.enable_truncation(int(config["data"]["sequence_length"]))
    encodings = tokenizer.encode_batch([example.text for example in examples])
    classes = {label: number for number, label in enumerate(sorted({example.label for example in examples}))}
    write_integers(folder / "tokens.bin", (encoding.ids for encoding in encodings))
    write_integers(folder / "lengths.bin", [map(len, encodings)])
    write_integers(folder / "labels.bin", [(classes[example.label] for example in examples)])
    (folder / "classes.json").write_text(json.dumps(list(classes)))
    (folder / "openings.json").write_text(json.dumps([" ".join(example.text.split())[:80] for example in examples]))


def read_data(config: Config) -> str | list[Example]:
    data = config["data"]
    if config["task"] == "classification":
        if data["path"] is None:
            return builtin_data.docstrings_by_package()
        return read_examples(Path(data["path"]), data["text_column"], data["label_column"], data["encoding"])
    if data["path"] is None:
        return builtin_data.python_docs() if data["builtin"] == "python_docs" else builtin_data.python_source()
    return read_text(Path(data["path"]), data["encoding"])


def cached(key: object, fill: Callable[[Path], None]) -> Path:
    """A folder named after all that its contents depend on. `fill` writes them, the first time."""
    scripts = [Path(file).read_bytes() for file in (__file__, user_images.__file__)]
    digest = hashlib.sha256(repr((scripts, key)).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "heddle" / "prepared" / digest[:20]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the ranks of a run all come here
        if folder.exists() and (not (folder / "model").is_symlink() or (folder / "model" / "config.json").exists()):
            return folder
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            fill(draft)
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
    return folder


def prepare_tokens(config: Config) -> Path:
    data, name = read_data(config), config["model"]["pretrained"]

    def fill(folder: Path) -> None:
        if config["data"].get("tokenizer") != "bytes":
            require_tokenizers()
        if name is not None:
            (folder / "model").symlink_to(fetch(name))
        if isinstance(data, str):
            prepare_text(config, data, folder)
        else:
            prepare_examples(config, data, folder)

    local = (local_model(name or "") / "tokenizer.json").resolve()
    tokenizer = (local, local.read_bytes()) if name and local.exists() else name
    settings = (config["model"].get("vocab_size"), config["data"].get("tokenizer"), config["data"]["sequence_length"])
    return cached((tokenizer, settings, data), fill)


def prepare_images(config: Config) -> Path:
    name, path, side = config["model"]["pretrained"], config["data"]["path"], int(config["data"]["image_size"])
    if name is not None and not Path(name).is_dir():
        raise BadInputError(f"model.pretrained: '{name}' is not the folder of an earlier run")
    files = builtin_data.photographs() if path is None else user_images.find_images(Path(path))
    folder = cached((side, files), lambda draft: user_images.write_pixels(files, side, draft))
    user_images.report_skipped(folder)
    return folder


def prepare(config: Config) -> Path:
    return prepare_images(config) if config["task"] == "autoencoder" else prepare_tokens(config)


if __name__ == "__main__":
    try:
        with contextlib.redirect_stdout(sys.stderr):
            prepared = prepare(json.load(sys.stdin))
        print(prepared)
    except (BadInputError, OSError) as fault:
        sys.exit(f"heddle: {fault}")
    except ModuleNotFoundError as missing:
        package = {"PIL": "pillow", "skimage": "scikit-image"}.get(missing.name or "", missing.name)
        print(f"heddle: this run needs the Python package {package}", file=sys.stderr)
        sys.exit(LACKS_PACKAGES)
