"""A language model's tokens: those that open and end a text, and those that a stretch of a text becomes."""

from __future__ import annotations

import functools
import itertools
import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from heddle.data.tokenizer import named_tokens, pieces_of, settings_of, without_prefix_space

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Span = tuple[int, int]  # A span is a start and an end in a text's characters.


class Tokenized(NamedTuple):
    ids: list[int]
    offsets: list[Span]

    def touching(self, spans: Iterable[Span]) -> bytearray:
        """Has a 1 for each token that holds a character of a span."""
        marks = bytearray(len(self.ids))
        for start, end in spans:
            first = bisect_right(self.offsets, start, key=itemgetter(1))
            last = bisect_left(self.offsets, end, key=itemgetter(0)) if start < end else first
            marks[first:last] = b"\1" * (last - first)
        return marks


def ids_in(model: Path, file: str, key: str) -> list[int]:
    """A model with a vision tower may name its tokens only in `text_config`."""
    settings = settings_of(model, file)
    value = settings[key] if settings.get(key) is not None else (settings.get("text_config") or {}).get(key)
    return [number for number in (value if isinstance(value, list) else [value]) if isinstance(number, int)]


class Vocabulary:
    """The tokens of a model that reads bytes. It has no special ones."""

    def __init__(self) -> None:
        self.added: dict[int, str] = {}  # The tokens that stand for their text, whatever surrounds it.
        self.leading: list[int] = []  # The tokens that open every text.
        self.start: int | None = None
        self.end: int | None = None
        self.separator: str | None = None  # The token between plain texts.
        self.stops: list[int] = []  # The tokens at which generation stops.

    def opened(self, ids: list[int]) -> list[int]:
        """Puts the leading tokens before a text's, but not those that the text has itself."""
        typed = next(n for n in range(len(self.leading), -1, -1) if ids[:n] == self.leading[:n])
        return self.leading + ids[typed:]

    def tokenize(self, texts: list[str], opens: bool = True) -> Iterator[Tokenized]:
        """Without `opens`, each text goes on from an earlier one."""
        for text in texts:
            offsets = [(index, index + 1) for index, character in enumerate(text) for _ in character.encode()]
            yield Tokenized([*text.encode()], offsets)

    def continue_with(self, parts: list[str]) -> Iterator[list[int]]:
        """The tokens of parts that do not open a text."""
        return map(self.ids_of, parts)

    def ids_of(self, part: str) -> list[int]:
        """The tokens of one short part that does not open a text. Unlike a batch, it wakes no threads."""
        return [*part.encode()]

    def pieces(self) -> list[list[int]]:
        return [[byte] for byte in range(256)]

    def save(self, folder: Path, turn_ends: Iterable[int]) -> None:
        """Writes what generation needs. `turn_ends` are the tokens that end an assistant's turn."""
        (folder / "ends.json").write_text(json.dumps(sorted({*self.stops, *turn_ends})))
        (folder / "pieces.json").write_text(json.dumps(self.pieces()))


class TokenizerVocabulary(Vocabulary):
    """The tokens of a tokenizer. The folder `model` need not exist."""

    def __init__(self, tokenizer: Tokenizer, model: Path) -> None:
        self.added = {number: token.content for number, token in tokenizer.get_added_tokens_decoder().items()}
        sample = tokenizer.encode("a 1")
        self.leading = sample.ids[: len([*itertools.takewhile(bool, sample.special_tokens_mask)])]

        def configured(name: str) -> list[int]:
            return [number for number in ids_in(model, "config.json", f"{name}_id") if number in self.added]

        def special(name: str) -> int | None:
            token = named_tokens(model).get(name)
            number: int | None = tokenizer.token_to_id(token) if token else None
            return next(iter(configured(name)), None) if number is None else number

        self.start, self.end = special("bos_token"), special("eos_token")
        self.separator = next((self.added[number] for number in configured("eos_token")), None)
        self.stops = [] if self.end is None else [self.end]
        for file in ("config.json", "generation_config.json"):
            self.stops += ids_in(model, file, "eos_token_id")
        # A post-processor would add tokens, and may trim spaces off the offsets.
        self.tokenizer = tokenizer.from_str(tokenizer.to_str())
        self.tokenizer.post_processor = None
        self.tokenizer.encode_special_tokens = tokenizer.encode_special_tokens

    @functools.cached_property
    def inner_tokenizer(self) -> Tokenizer:
        return without_prefix_space(self.tokenizer)

    def tokenize(self, texts: list[str], opens: bool = True) -> Iterator[Tokenized]:
        for encoding in (self.tokenizer if opens else self.inner_tokenizer).encode_batch(texts):
            yield Tokenized(encoding.ids, encoding.offsets)

    def continue_with(self, parts: list[str]) -> Iterator[list[int]]:
        return (encoding.ids for encoding in self.inner_tokenizer.encode_batch(parts))

    def ids_of(self, part: str) -> list[int]:
        return [*self.inner_tokenizer.encode(part).ids]

    def pieces(self) -> list[list[int]]:
        return pieces_of(self.tokenizer)
