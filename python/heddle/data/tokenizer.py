"""Loads a pretrained tokenizer, and spells out its tokens."""

from __future__ import annotations

import importlib.metadata
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def require_tokenizers() -> None:
    """Version 1.0 has another interface, which transformers does not take either."""
    if not importlib.metadata.version("tokenizers").startswith("0."):
        raise ModuleNotFoundError(name="tokenizers")


def pretrained_tokenizer(model: Path) -> Tokenizer:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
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
