"""Writes the prepared files of the tasks that read text. docs/data.md has their formats."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from heddle.data import Config, source
from heddle.data.classifier import cut_to, write_labelled
from heddle.data.examples import ExampleWriter
from heddle.data.language import train_bpe, write_language
from heddle.data.messages import saving_warnings
from heddle.data.vocabulary import TokenizerVocabulary, Vocabulary

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def write_for_classifier(config: Config, tokenizer: Tokenizer, folder: Path) -> None:
    cut_to(int(config["data"]["sequence_length"]), tokenizer, folder / "model")
    write_labelled(source.examples(config), tokenizer, folder)
    source.write_eval(config, folder, lambda scored, to: write_labelled(source.examples(scored, True), tokenizer, to))


def write_for_language_model(config: Config, tokenizer: Tokenizer | None, folder: Path) -> None:
    if config["data"]["tokenizer"] == "bytes":
        vocabulary = Vocabulary()
    else:
        vocabulary = TokenizerVocabulary(tokenizer or train_bpe(config, folder), folder / "model")
    writer = ExampleWriter(vocabulary, folder / "model")
    write_language(config, writer, folder)
    source.write_eval(config, folder, lambda scored, to: write_language(scored, writer, to))
    vocabulary.save(folder, writer.turn_ends())


def write_tokens(config: Config, tokenizer: Tokenizer | None, folder: Path) -> None:
    """Reads the run's data, and writes it into `folder`.

    Without a tokenizer, a language model gets bytes, or a BPE that is trained here and saved as `tokenizer.json`.
    """
    with saving_warnings(folder):
        if config["task"] == "classification":
            assert tokenizer is not None, "a classifier always has its model's tokenizer"
            write_for_classifier(config, tokenizer, folder)
        else:
            write_for_language_model(config, tokenizer, folder)
