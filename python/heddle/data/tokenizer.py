"""Loads a pretrained tokenizer, and spells out its tokens."""

from __future__ import annotations

import importlib.metadata
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from heddle.data.messages import BadInputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# These keys of tokenizer_config.json outrank these attributes of tokenizer.json's BertNormalizer, as in transformers.
BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# transformers takes tokenizer.json as it is for these values of `tokenizer_class`.
GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")


def require_tokenizers() -> None:
    """Version 1.0 has another interface, which transformers does not take either."""
    if not importlib.metadata.version("tokenizers").startswith("0."):
        raise ModuleNotFoundError(name="tokenizers")


def read_tokenizer(file: Path) -> Tokenizer:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # The library raises nothing more specific.
        raise BadInputError(f"{file.resolve()} is not a valid tokenizer: {error}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def settings_of(model: Path) -> dict[str, Any]:
    """Reads a model's tokenizer_config.json, if it has one."""
    file = model / "tokenizer_config.json"
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise BadInputError(f"{file.resolve()} is not a valid JSON object: {error}") from error


def pretrained_tokenizer(model: Path) -> Tokenizer:
    from tokenizers import normalizers, pre_tokenizers

    tokenizer, settings = read_tokenizer(model / "tokenizer.json"), settings_of(model)
    is_generic = settings.get("tokenizer_class") in GENERIC_CLASSES
    if isinstance(tokenizer.normalizer, normalizers.BertNormalizer) and not is_generic:
        for key in BERT_SETTINGS.keys() & settings.keys():
            setattr(tokenizer.normalizer, BERT_SETTINGS[key], settings[key])
    if isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
        # A text is tokenized in parts, and each of them would get that space.
        tokenizer.pre_tokenizer.add_prefix_space = False
    return tokenizer


def pieces_of(tokenizer: Tokenizer) -> list[list[int]]:
    """Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    byte_of = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
    tokens = (tokenizer.id_to_token(number) or "" for number in range(tokenizer.get_vocab_size()))
    return [[byte_of[c] for c in token] if byte_of.keys() >= set(token) else [*token.encode()] for token in tokens]
