"""Writes a language model's data: plain text as one stream of tokens, and rows as examples."""

from __future__ import annotations

import json
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from heddle.data import Config, source
from heddle.data.examples import ExampleWriter
from heddle.data.parts import batches_of, parts_of
from heddle.data.rows import BLANK_LINE, Text
from heddle.data.vocabulary import Vocabulary

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def stream_parts(config: Config, separator: str = BLANK_LINE, leading: str = "") -> Iterator[str]:
    """All the plain texts, with the separator between them. None starts with `leading`, which each window gets."""
    for number, row in enumerate(source.rows(config)):
        assert isinstance(row, Text), "a source with rows is written as examples"
        if number > 0:
            yield separator
        parts = parts_of(row.chunks)
        yield next(parts, "").removeprefix(leading)
        yield from parts


def train_bpe(config: Config, folder: Path) -> Tokenizer:
    from tokenizers import ByteLevelBPETokenizer, Tokenizer

    rows = ExampleWriter(Vocabulary(), folder / "model").parts(source.rows(config))
    texts = (part.text for part in rows) if source.has_rows(config) else stream_parts(config)
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, vocab_size=int(config["model"]["vocab_size"]), show_progress=False)
    bpe.save(str(folder / "tokenizer.json"))
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def write_language(config: Config, writer: ExampleWriter, folder: Path) -> None:
    vocabulary = writer.vocabulary
    (folder / "leading.json").write_text(json.dumps(vocabulary.leading))
    if source.has_rows(config):
        writer.write(source.rows(config, can_chat=bool(writer.template_names)), folder)
        return
    leading = "".join(vocabulary.added.get(number, "") for number in vocabulary.leading)
    with (folder / "tokens.bin").open("wb") as tokens:
        for batch in batches_of(stream_parts(config, vocabulary.separator or BLANK_LINE, leading), len):
            tokens.writelines(array("i", ids) for ids in vocabulary.continue_with(batch))
