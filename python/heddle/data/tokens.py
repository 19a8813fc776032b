"""Writes the prepared files of the tasks that read text.

`tokens.bin` holds int32 tokens. Language modelling adds `pieces.json`, each token's bytes. Classification adds
`lengths.bin`, `labels.bin`, `classes.json` and `openings.json`.
"""

from __future__ import annotations

import json
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from heddle.data import Config, source
from heddle.data.messages import keeping_warnings
from heddle.data.tokenizer import pieces_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def write_integers(file: Path, rows: Iterable[Iterable[int]]) -> None:
    with file.open("wb") as stream:
        for row in rows:
            array("i", row).tofile(stream)


def write_text(config: Config, tokenizer: Tokenizer | None, folder: Path) -> None:
    text = source.text(config)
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
    if tokenizer is None:
        from tokenizers import ByteLevelBPETokenizer

        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(parts, vocab_size=int(config["model"]["vocab_size"]), show_progress=False)
        tokenizer.save(str(folder / "tokenizer.json"))
    batches = (tokenizer.encode_batch(parts[i : i + 256], add_special_tokens=False) for i in range(0, len(parts), 256))
    write_integers(folder / "tokens.bin", (encoding.ids for batch in batches for encoding in batch))
    (folder / "pieces.json").write_text(json.dumps(pieces_of(tokenizer)))


def write_examples(config: Config, tokenizer: Tokenizer, folder: Path) -> None:
    examples = source.examples(config)
    tokenizer.enable_truncation(int(config["data"]["sequence_length"]))
    encodings = tokenizer.encode_batch([example.text for example in examples])
    classes = {label: number for number, label in enumerate(sorted({example.label for example in examples}))}
    write_integers(folder / "tokens.bin", (encoding.ids for encoding in encodings))
    write_integers(folder / "lengths.bin", [map(len, encodings)])
    write_integers(folder / "labels.bin", [(classes[example.label] for example in examples)])
    (folder / "classes.json").write_text(json.dumps(list(classes)))
    (folder / "openings.json").write_text(json.dumps([" ".join(example.text.split())[:80] for example in examples]))


def write_tokens(config: Config, tokenizer: Tokenizer | None, folder: Path) -> None:
    """Reads the run's data, and writes it into `folder`.

    Without a tokenizer, a language model gets bytes, or a BPE that is trained here and saved as `tokenizer.json`.
    """
    with keeping_warnings(folder):
        if config["task"] == "classification":
            assert tokenizer is not None, "a classifier is always pretrained"
            write_examples(config, tokenizer, folder)
        else:
            write_text(config, tokenizer, folder)
