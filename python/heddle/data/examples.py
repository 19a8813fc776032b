"""Writes a language model's examples: `tokens.bin`, `lengths.bin` and `counted.bin`."""

from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from heddle.data.chat import ChatTemplate
from heddle.data.messages import BadInputError
from heddle.data.parts import batches_of, parts_of
from heddle.data.rows import Chat, Completion, Row, Text
from heddle.data.vocabulary import Span, Vocabulary

BLANK_LINE = "\n\n"


class Part(NamedTuple):
    """An example is one part, except that a long text is several."""

    text: str
    counted: list[Span]
    is_first: bool = True
    is_last: bool = True
    is_chat: bool = False  # A template writes the special tokens itself.


def parts_of_text(text: Text) -> Iterator[Part]:
    """The parts are as long as a batch, so that all but the longest texts are tokenized whole."""
    parts = map("".join, batches_of(parts_of(text.chunks), len))
    part, is_first = next(parts, None), True
    while part is not None:
        following = next(parts, None)
        yield Part(part, [(0, len(part))], is_first, is_last=following is None)
        part, is_first = following, False


def with_blank_line(part: Part) -> Part:
    """It ends an example where there is no end token, and counts as that would."""
    if part.is_chat or not part.is_last or part.text.endswith(BLANK_LINE):
        return part
    text = part.text + BLANK_LINE
    return part._replace(text=text, counted=[(part.counted[0][0], len(text))])


class ExampleWriter:
    def __init__(self, vocabulary: Vocabulary, model: Path) -> None:
        self.vocabulary, self.model = vocabulary, model
        self.template: ChatTemplate | None = None  # The first chat loads it.

    def parts(self, rows: Iterable[Row]) -> Iterator[Part]:
        for row in rows:
            if isinstance(row, Chat):
                self.template = self.template or ChatTemplate(self.model, self.vocabulary, row.place)
                parts: Iterable[Part] = [Part(*self.template.spell(row), is_chat=True)]
            elif isinstance(row, Completion):
                text = row.prompt + row.completion
                parts = [Part(text, [(len(row.prompt), len(text))])]
            else:
                parts = parts_of_text(row)
            yield from map(with_blank_line, parts) if self.vocabulary.end is None else parts

    def tokenized(self, rows: Iterable[Row]) -> Iterator[tuple[list[int], bytearray, bool]]:
        """Each part's tokens, a 1 for each of them that counts, and whether the part ends its example."""
        vocabulary = self.vocabulary
        for batch in batches_of(self.parts(rows), lambda part: len(part.text)):
            openings = vocabulary.tokenize([part.text for part in batch if part.is_first])
            inner = [part.text for part in batch if not part.is_first]
            continuations = vocabulary.continue_with(inner) if inner else iter(())
            for part in batch:
                if part.is_first:
                    leading, text = [] if part.is_chat else vocabulary.leading, next(openings)
                    ids, counted = leading + text.ids, bytearray(len(leading)) + text.touching(part.counted)
                else:
                    ids = next(continuations)
                    counted = bytearray(b"\1" * len(ids))
                has_end = ids[-1:] == [vocabulary.end] and counted[-1]
                if part.is_last and not part.is_chat and vocabulary.end is not None and not has_end:
                    ids, counted = [*ids, vocabulary.end], counted + b"\1"
                if part.is_first and ids:
                    counted[0] = 0  # Nothing predicts it.
                yield ids, counted, part.is_last

    def write(self, rows: Iterable[Row], folder: Path) -> None:
        with (
            (folder / "tokens.bin").open("wb") as tokens,
            (folder / "lengths.bin").open("wb") as lengths,
            (folder / "counted.bin").open("wb") as counted,
        ):
            length = 0
            for ids, marks, is_last in self.tokenized(rows):
                if is_last and length == 0 and not any(marks):  # It is a lone token, or the tokenizer has dropped it.
                    continue
                array("i", ids).tofile(tokens)
                counted.write(marks)
                length += len(ids)
                if is_last:
                    array("i", [length]).tofile(lengths)
                    length = 0
            if lengths.tell() == 0:
                raise BadInputError("data.path: no row has a token to predict")
