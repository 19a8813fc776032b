"""Writes a classifier's rows, a batch at a time."""

from __future__ import annotations

import json
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from heddle.data.held_out import hash_of
from heddle.data.labelled import Example
from heddle.data.messages import warn
from heddle.data.parts import batches_of
from heddle.data.tokenizer import settings_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer

CHARACTERS_PER_TOKEN = 100  # Far more than any text averages.
OPENING_CHARACTERS = 80
OPENING_BYTES = 128  # Each row has this many in openings.bin, so that training finds one without reading the rest.


def cut_to(sequence_length: int, tokenizer: Tokenizer, model: Path) -> None:
    """Makes the tokenizer cut a longer text, on the side that the model prefers."""
    tokenizer.enable_truncation(sequence_length, direction=settings_of(model).get("truncation_side", "right"))


def opening_of(text: str) -> bytes:
    opening = " ".join(text.split(maxsplit=OPENING_CHARACTERS))[:OPENING_CHARACTERS].encode()
    return opening[:OPENING_BYTES].decode(errors="ignore").encode().ljust(OPENING_BYTES, b"\0")


def renumber(file: Path, new_numbers: list[int]) -> None:
    with file.open("r+b") as stream:
        while block := stream.read(1 << 16):
            stream.seek(-len(block), 1)
            array("i", (new_numbers[number] for number in array("i", block))).tofile(stream)


def shortened(text: str, tokenizer: Tokenizer) -> str:
    """Tokenizing takes hundreds of bytes a token, so a huge text first loses what is far past the tokenizer's limit."""
    limit = tokenizer.truncation or {}
    most = limit["max_length"] * CHARACTERS_PER_TOKEN
    if len(text) <= most:
        return text
    end = text[:most] if limit["direction"] == "right" else text[-most:]
    return end if tokenizer.encode(end).overflowing else text


def write_texts(texts: Iterable[str], tokenizer: Tokenizer, folder: Path) -> None:
    """The tokenizer must have been `cut_to` a length."""
    count, cut, limit = 0, 0, tokenizer.truncation or {}
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "lengths.bin").open("wb") as lengths,
        (folder / "openings.bin").open("wb") as openings,
    ):
        for batch in batches_of(texts, len):
            encodings = tokenizer.encode_batch([shortened(text, tokenizer) for text in batch])
            tokens.writelines(array("i", encoding.ids) for encoding in encodings)
            array("i", map(len, encodings)).tofile(lengths)
            openings.writelines(map(opening_of, batch))
            count, cut = count + len(batch), cut + sum(bool(encoding.overflowing) for encoding in encodings)
    if cut:
        warn(f"{cut} of {count} texts were cut at data.sequence_length = {limit['max_length']}")


def write_labelled(examples: Iterable[Example], tokenizer: Tokenizer, folder: Path) -> None:
    # Classes are numbered as they come, and in sorted order once all are known.
    numbers: dict[str, int] = {}

    def texts() -> Iterator[str]:
        with (folder / "labels.bin").open("wb") as labels, (folder / "hashes.bin").open("wb") as hashes:
            for text, label in examples:
                array("i", [numbers.setdefault(label, len(numbers))]).tofile(labels)
                hashes.write(hash_of(text))  # A row whose label is corrected stays on its side.
                yield text

    write_texts(texts(), tokenizer, folder)
    classes = {label: number for number, label in enumerate(sorted(numbers))}
    renumber(folder / "labels.bin", [classes[label] for label in numbers])
    (folder / "classes.json").write_text(json.dumps(list(classes)))
