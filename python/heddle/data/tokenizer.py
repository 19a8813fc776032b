"""Loads a pretrained tokenizer, as transformers would, and spells out its tokens."""

from __future__ import annotations

import importlib.metadata
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from heddle.data.messages import BadInputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Each key of tokenizer_config.json here outranks an attribute of tokenizer.json's BertNormalizer, as in transformers.
BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# transformers takes tokenizer.json as it is for these values of `tokenizer_class`.
GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
LLAMA_CLASSES = ("LlamaTokenizer", "LlamaTokenizerFast")
TOKEN_ORDER = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
TOKEN_FIELDS = {"content", "single_word", "lstrip", "rstrip", "normalized", "special"}

# SentencePiece spells a space with this character, and a byte that no piece covers as <0x0A>.
SPACE = "\u2581"
BYTE_FALLBACK = re.compile("<0x([0-9A-F]{2})>")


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


def settings_of(model: Path, name: str = "tokenizer_config.json") -> dict[str, Any]:
    """Reads one of a model's JSON files, if it has that one."""
    file = model / name
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise BadInputError(f"{file.resolve()} is not a valid JSON object: {error}") from error


def token_settings(model: Path) -> dict[str, Any]:
    """As in transformers, special_tokens_map.json outranks a tokenizer_config.json without `added_tokens_decoder`."""
    settings, special = settings_of(model), settings_of(model, "special_tokens_map.json")
    return special | settings if "added_tokens_decoder" in settings else settings | special


def content_of(token: object) -> object:
    """Older files hold a token's text inside an object."""
    return token.get("content") if isinstance(token, dict) else token


def named_tokens(model: Path) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and their like."""
    settings = token_settings(model)
    extra = settings.get("extra_special_tokens")
    tokens = {key: content_of(value) for key, value in (settings | (extra if isinstance(extra, dict) else {})).items()}
    return {key: token for key, token in tokens.items() if key.endswith("_token") and isinstance(token, str)}


def add_listed_tokens(tokenizer: Tokenizer, model: Path) -> None:
    """Adds the tokens that the files beside tokenizer.json list, in the order in which transformers numbers them."""
    from tokenizers import AddedToken

    settings, named = token_settings(model), named_tokens(model)
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    special = [named.pop(key) for key in TOKEN_ORDER if key in named] + [*named.values()]
    special += map(str, map(content_of, extra if isinstance(extra, list) else []))

    def known() -> set[str]:
        return {token.content for token in tokenizer.get_added_tokens_decoder().values()}

    listed = settings.get("added_tokens_decoder")
    if listed is None:
        old, own = settings_of(model, "added_tokens.json"), known()
        listed = {old[text]: {"content": text, "special": text in special} for text in old.keys() - own}
    fields = (listed[number] for number in sorted(listed, key=int))
    tokenizer.add_tokens([AddedToken(**{key: token[key] for key in token.keys() & TOKEN_FIELDS}) for token in fields])
    own = known()
    tokenizer.add_special_tokens([text for text in special if text and text not in own])
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))


def pretrained_tokenizer(model: Path) -> Tokenizer:
    from tokenizers import normalizers, pre_tokenizers

    tokenizer, settings = read_tokenizer(model / "tokenizer.json"), settings_of(model)
    is_generic = settings.get("tokenizer_class") in GENERIC_CLASSES
    if isinstance(tokenizer.normalizer, normalizers.BertNormalizer) and not is_generic:
        for key in BERT_SETTINGS.keys() & settings.keys():
            setattr(tokenizer.normalizer, BERT_SETTINGS[key], settings[key])
    if isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel) and not is_generic:
        tokenizer.pre_tokenizer.add_prefix_space = bool(settings.get("add_prefix_space"))
    if settings.get("tokenizer_class") in LLAMA_CLASSES and getattr(tokenizer.model, "byte_fallback", False):
        # Older files put a space after each special token too, which transformers keeps only for `legacy`.
        scheme = (
            "never" if settings.get("add_prefix_space") is False else "always" if settings.get("legacy") else "first"
        )
        tokenizer.normalizer = normalizers.Sequence([])
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    try:
        add_listed_tokens(tokenizer, model)
    except (AttributeError, TypeError, ValueError) as error:
        raise BadInputError(f"the added tokens that {model.resolve()} lists are not valid: {error}") from error
    return tokenizer


def without_prefix_space(tokenizer: Tokenizer) -> Tokenizer:
    """A copy for the parts of a long text, each of which might otherwise get the space that opens a text."""

    def changed(step: dict[str, Any]) -> dict[str, Any]:
        match step.get("type"):
            case "ByteLevel":
                return step | {"add_prefix_space": False}
            case "Metaspace":
                return step | {"prepend_scheme": "never"}
            case "Prepend":
                return {"type": "Sequence", "normalizers": []}
        return step

    copy = tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str(), object_hook=changed)))
    copy.encode_special_tokens = tokenizer.encode_special_tokens
    return copy


def pieces_of(tokenizer: Tokenizer) -> list[list[int]]:
    """The bytes of each token."""
    # Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 on.
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    byte_of = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
    is_byte_level = "ByteLevel" in repr((tokenizer.pre_tokenizer, tokenizer.decoder))
    added = tokenizer.get_added_tokens_decoder()

    def piece(number: int) -> list[int]:
        token = tokenizer.id_to_token(number) or ""
        if is_byte_level:
            is_literal = number in added or not byte_of.keys() >= set(token)
            return [*token.encode()] if is_literal else [byte_of[character] for character in token]
        byte = BYTE_FALLBACK.fullmatch(token)
        return [int(byte[1], 16)] if byte else [*token.replace(SPACE, " ").encode()]

    return [piece(number) for number in range(max(tokenizer.get_vocab().values()) + 1)]
