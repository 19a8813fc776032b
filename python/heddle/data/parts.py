"""Cuts text into parts where no token spans the cut, so that they can be tokenized side by side, a few at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

# A part has about SHORTEST characters, and at most LONGEST where lines are long.
SHORTEST = 20_000
LONGEST = 200_000

# The tokenizer takes a few hundred bytes for each token of a batch, so these bound its memory.
BATCH_CHARACTERS = 500_000
BATCH_ITEMS = 1024


def end_of_part(text: str, start: int) -> int | None:
    """A part ends before a line break, or else before a space. It is None if that depends on the text to come."""
    end = text.find("\n", start + SHORTEST, start + LONGEST)
    if end < 0 and len(text) < start + LONGEST:
        return None
    if end < 0:
        end = text.rfind(" ", start + SHORTEST, start + LONGEST)
    if end < 0:
        return start + LONGEST
    return start + (len(text[start:end].rstrip()) or SHORTEST)


def parts_of(pieces: Iterable[str]) -> Iterator[str]:
    """The parts depend on the text alone, and not on the pieces in which it arrives."""
    text = ""
    for piece in pieces:
        text, start = text + piece, 0
        while (end := end_of_part(text, start)) is not None:
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


def batches_of(items: Iterable[Item], length: Callable[[Item], int]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    characters = 0
    for item in items:
        batch.append(item)
        characters += length(item)
        if characters >= BATCH_CHARACTERS or len(batch) == BATCH_ITEMS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def size_of(text: str) -> int:
    """A text's bytes, which bound its tokens."""
    return len(text.encode())


def long_parts_of(pieces: Iterable[str]) -> Iterator[str]:
    """Parts as long as a batch, so that all but the longest texts are tokenized whole."""
    return map("".join, batches_of(parts_of(pieces), size_of))
