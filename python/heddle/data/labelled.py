"""Turns a table's rows into a classifier's examples, and checks their labels."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from heddle.data.messages import BadInputError, Warnings
from heddle.data.readers.tables import Record


class Example(NamedTuple):
    text: str
    label: str


def check_labels(first_places: dict[str, str], counts: Counter[str]) -> None:
    """Refuses two spellings of one label, and points out the labels that no other row has."""
    strays = Warnings()
    seen: dict[str, str] = {}
    for label, place in first_places.items():
        other = seen.setdefault(unicodedata.normalize("NFKC", label).casefold().removesuffix(".0").rstrip("."), label)
        if other != label:
            raise BadInputError(
                f"{place}: the label '{label[:80]}' is spelt '{other[:80]}' in {first_places[other]}; "
                "spell them alike, or give two classes names that differ in more than case and a final period"
            )
        if counts[label] == 1:
            strays.add(f"{place}: warning: no other row has the label '{label[:80]}'")
    if 4 * strays.count <= counts.total():  # Otherwise the table is too small for a rare label to stand out.
        strays.report()


def tidied(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def examples_of(records: Iterable[Record], columns: Sequence[str], path: Path, is_eval: bool) -> Iterator[Example]:
    first_places: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for record in records:
        example = Example(*(tidied(record.text(column)) for column in columns))
        if not all(example):
            raise BadInputError(f"{record.place}: this row has no '{columns[example.index('')]}'")
        first_places.setdefault(example.label, record.place)
        counts[example.label] += 1
        yield example
    if is_eval and not counts:
        raise BadInputError(f"{path} holds no rows")
    if not is_eval and len(counts) < 2:
        raise BadInputError(f"{path}: a classifier needs at least two labels, but the data has {list(counts)}")
    check_labels(first_places, counts)
