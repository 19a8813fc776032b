"""Writes a language model's examples: `tokens.bin`, `lengths.bin`, `counted.bin` and `hashes.bin`."""

import itertools
import json
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from heddle.data.chat.template import ChatTemplate, templates_of
from heddle.data.chat.turns import ChatSpeller
from heddle.data.held_out import hash_of
from heddle.data.messages import BadInputError
from heddle.data.parts import batches_of, long_parts_of, size_of
from heddle.data.readers.tables import encodable
from heddle.data.rows import BLANK_LINE, Chat, Completion, Instruction, Row
from heddle.data.vocabulary import Span, Vocabulary

EVERYTHING = [(0, 2**63)]


class Part(NamedTuple):
    """A stretch of an example that is tokenized at once. Most examples have one."""

    text: str
    counted: list[Span]
    row_hash: bytes
    is_first: bool
    is_last: bool
    is_chat: bool  # A template writes the special tokens itself.


def parts_of_example(texts: Iterable[str], counted: list[Span], row_hash: bytes, is_chat: bool) -> Iterator[Part]:
    """`counted` has spans of all the texts together."""
    start = 0
    for text, following in itertools.pairwise(itertools.chain(texts, [None])):
        assert text is not None, "only the end is None"
        end = start + len(text)
        spans = [(max(first, start) - start, min(last, end) - start) for first, last in counted]
        spans = [(first, last) for first, last in spans if first < last]
        row_hash = row_hash or hash_of(text)
        yield Part(text, spans, row_hash, start == 0, following is None, is_chat)
        start = end


def with_blank_line(part: Part) -> Part:
    """A blank line ends an example where there is no end token, and counts in the loss as that token would."""
    if part.is_chat or not part.is_last or (part.counted and part.text.endswith(BLANK_LINE)):
        return part
    text = part.text + BLANK_LINE
    return part._replace(text=text, counted=[*part.counted, (len(part.text), len(text))])


class ExampleWriter:
    def __init__(self, vocabulary: Vocabulary, model: Path) -> None:
        self.vocabulary, self.model = vocabulary, model
        self.template_names = templates_of(model).keys()
        self.spellers: dict[str, ChatSpeller] = {}  # A template's first chat loads it.

    def turn_ends(self) -> set[int]:
        """The tokens that have ended an answer in a chat."""
        return {number for speller in self.spellers.values() for number in speller.turn_ends}

    def parts_of_chat(self, chat: Chat) -> Iterator[Part]:
        name = "tool_use" if chat.tools and "tool_use" in self.template_names else "default"
        if name not in self.spellers:
            self.spellers[name] = ChatSpeller(ChatTemplate(self.model, self.vocabulary, chat.place, name))
        row_hash = hash_of(json.dumps(chat.messages, sort_keys=True, default=str))
        for example in self.spellers[name].examples(chat):
            spans = [*example.answers.values()]
            cut = 0 if example.is_joined else spans[0][0]
            texts = itertools.chain(long_parts_of([example.text[:cut]]), long_parts_of([example.text[cut:]]))
            yield from parts_of_example(texts, spans, row_hash, is_chat=True)

    def parts_of_row(self, row: Row) -> Iterator[Part]:
        if isinstance(row, Instruction):
            row = row.chat if self.template_names else row.as_completion()
        if isinstance(row, Chat):
            return self.parts_of_chat(row)
        if isinstance(row, Completion):
            text = encodable(row.prompt + row.completion)
            return parts_of_example(long_parts_of([text]), [(len(row.prompt), len(text))], hash_of(text), False)
        return parts_of_example(long_parts_of(row.chunks), EVERYTHING, b"", False)

    def parts(self, rows: Iterable[Row]) -> Iterator[Part]:
        parts = itertools.chain.from_iterable(map(self.parts_of_row, rows))
        return map(with_blank_line, parts) if self.vocabulary.end is None else parts

    def tokenized(self, rows: Iterable[Row]) -> Iterator[tuple[Part, list[int], bytearray]]:
        """Each part, its tokens, and a 1 for each of them that counts."""
        vocabulary = self.vocabulary
        for batch in batches_of(self.parts(rows), lambda part: size_of(part.text)):
            openings = vocabulary.tokenize([part.text for part in batch if part.is_first])
            continuations = vocabulary.tokenize([part.text for part in batch if not part.is_first], opens=False)
            for part in batch:
                text = next(openings if part.is_first else continuations)
                ids, counted = text.ids, text.touching(part.counted)
                if part.is_first and not part.is_chat:
                    ids = vocabulary.opened(ids)
                    counted = counted.rjust(len(ids), b"\0")
                    counted[: len(vocabulary.leading)] = bytes(len(vocabulary.leading))
                has_end = ids[-1:] == [vocabulary.end] and counted[-1]
                if part.is_last and not part.is_chat and vocabulary.end is not None and not has_end:
                    ids, counted = [*ids, vocabulary.end], counted + b"\1"
                if part.is_first and ids:
                    counted[0] = 0  # Nothing predicts it.
                yield part, ids, counted

    def write(self, rows: Iterable[Row], folder: Path) -> None:
        with (
            (folder / "tokens.bin").open("wb") as tokens,
            (folder / "lengths.bin").open("wb") as lengths,
            (folder / "counted.bin").open("wb") as counted,
            (folder / "hashes.bin").open("wb") as hashes,
        ):
            length = 0
            for part, ids, marks in self.tokenized(rows):
                if part.is_last and length == 0 and not any(marks):  # The example has no token to predict.
                    continue
                array("i", ids).tofile(tokens)
                counted.write(marks)
                length += len(ids)
                if part.is_last:
                    array("i", [length]).tofile(lengths)
                    hashes.write(part.row_hash)
                    length = 0
            if lengths.tell() == 0:
                raise BadInputError("data.path: no row has a token to predict")
