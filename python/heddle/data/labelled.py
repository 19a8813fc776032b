"""Turns a table's rows into a classifier's examples, and points out labels that look like mistakes."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from heddle.data.messages import BadInputError, Warnings
from heddle.data.readers.tables import Columns, Record


class Example(NamedTuple):
    text: str
    label: str


def warn_of_labels(first_places: dict[str, str], counts: Counter[str]) -> None:
    """A typing error makes a label that resembles another, and a shifted cell makes one that no other row has."""
    lookalikes, strays = Warnings(), Warnings()
    seen: dict[str, str] = {}
    for label, place in first_places.items():
        other = seen.setdefault(unicodedata.normalize("NFKC", label).casefold().removesuffix(".0").rstrip("."), label)
        if other != label:
            lookalikes.add(f"{place}: warning: '{label[:80]}' and '{other[:80]}' count as two labels")
        elif counts[label] == 1:
            strays.add(f"{place}: warning: no other row has the label '{label[:80]}'")
    lookalikes.report()
    if 4 * strays.count <= counts.total():  # Otherwise the table is too small for a rare label to stand out.
        strays.report()


def examples_of(records: Iterable[Record], columns: Columns, path: Path) -> Iterator[Example]:
    first_places: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for place, cells in records:
        example = Example(*(unicodedata.normalize("NFC", cell).strip() for cell in cells))
        if not all(example):
            raise BadInputError(f"{place}: this row has no '{columns[example.index('')]}'")
        first_places.setdefault(example.label, place)
        counts[example.label] += 1
        yield example
    if len(counts) < 2:
        raise BadInputError(f"{path}: a classifier needs at least two labels, but the data has {list(counts)}")
    warn_of_labels(first_places, counts)
