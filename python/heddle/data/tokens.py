"""Writes the prepared files of the tasks that read text, a batch at a time. docs/data.md has their formats."""

from __future__ import annotations

import json
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from heddle.data import Config, source
from heddle.data.messages import keeping_warnings
from heddle.data.parts import batches_of, parts_of
from heddle.data.tokenizer import pieces_of, settings_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer

BLANK_LINE = "\n\n"

OPENING_CHARACTERS = 80
OPENING_BYTES = 128  # Each row has this many in openings.bin, so that training finds one without reading the rest.


def text_parts(config: Config, separator: str = BLANK_LINE) -> Iterator[str]:
    """All the documents, with the separator between them."""
    for number, document in enumerate(source.documents(config)):
        if number > 0:
            yield separator
        yield from parts_of(document)


def separator_of(tokenizer: Tokenizer, model: Path) -> str:
    """The token with which a pretrained model has learnt that a text ends, or else a blank line."""
    settings = json.loads((model / "config.json").read_bytes()) if model.exists() else {}
    end = settings.get("eos_token_id")
    special = tokenizer.get_added_tokens_decoder()
    ends = [special[number].content for number in (end if isinstance(end, list) else [end]) if number in special]
    return str(ends[0]) if ends else BLANK_LINE


def write_bytes(config: Config, folder: Path) -> None:
    with (folder / "tokens.bin").open("wb") as tokens:
        for part in text_parts(config):
            array("i", list(part.encode())).tofile(tokens)
    (folder / "pieces.json").write_text(json.dumps([[byte] for byte in range(256)]))


def train_bpe(config: Config, file: Path) -> Tokenizer:
    from tokenizers import ByteLevelBPETokenizer, Tokenizer

    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(text_parts(config), vocab_size=int(config["model"]["vocab_size"]), show_progress=False)
    bpe.save(str(file))
    return Tokenizer.from_file(str(file))


def write_text(config: Config, tokenizer: Tokenizer, folder: Path) -> None:
    with (folder / "tokens.bin").open("wb") as tokens:
        for batch in batches_of(text_parts(config, separator_of(tokenizer, folder / "model")), len):
            for encoding in tokenizer.encode_batch(batch, add_special_tokens=False):
                array("i", encoding.ids).tofile(tokens)
    (folder / "pieces.json").write_text(json.dumps(pieces_of(tokenizer)))


def opening_of(text: str) -> bytes:
    opening = " ".join(text.split(maxsplit=OPENING_CHARACTERS))[:OPENING_CHARACTERS].encode()
    return opening[:OPENING_BYTES].decode(errors="ignore").encode().ljust(OPENING_BYTES, b"\0")


def renumber(file: Path, new_numbers: list[int]) -> None:
    with file.open("r+b") as stream:
        while block := stream.read(1 << 16):
            stream.seek(-len(block), 1)
            array("i", (new_numbers[number] for number in array("i", block))).tofile(stream)


def write_examples(config: Config, tokenizer: Tokenizer, folder: Path) -> None:
    side = settings_of(folder / "model").get("truncation_side", "right")
    tokenizer.enable_truncation(int(config["data"]["sequence_length"]), direction=side)
    # Classes are numbered as they come, and in sorted order once all are known.
    numbers: dict[str, int] = {}
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "lengths.bin").open("wb") as lengths,
        (folder / "labels.bin").open("wb") as labels,
        (folder / "openings.bin").open("wb") as openings,
    ):
        for batch in batches_of(source.examples(config), lambda example: len(example.text)):
            rows = [encoding.ids for encoding in tokenizer.encode_batch([example.text for example in batch])]
            tokens.writelines(array("i", row) for row in rows)
            array("i", map(len, rows)).tofile(lengths)
            array("i", (numbers.setdefault(example.label, len(numbers)) for example in batch)).tofile(labels)
            openings.writelines(opening_of(example.text) for example in batch)
    classes = {label: number for number, label in enumerate(sorted(numbers))}
    renumber(folder / "labels.bin", [classes[label] for label in numbers])
    (folder / "classes.json").write_text(json.dumps(list(classes)))


def write_tokens(config: Config, tokenizer: Tokenizer | None, folder: Path) -> None:
    """Reads the run's data, and writes it into `folder`.

    Without a tokenizer, a language model gets bytes, or a BPE that is trained here and saved as `tokenizer.json`.
    """
    with keeping_warnings(folder):
        if config["task"] == "classification":
            assert tokenizer is not None, "a classifier is always pretrained"
            write_examples(config, tokenizer, folder)
        elif config["data"]["tokenizer"] == "bytes":
            write_bytes(config, folder)
        else:
            write_text(config, tokenizer or train_bpe(config, folder / "tokenizer.json"), folder)
