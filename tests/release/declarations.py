"""Reads Heddle's installed headers. It relies on their format, in which a namespace's declarations are not indented."""

import re
from pathlib import Path

DECLARATION = re.compile(
    r"(?:struct|class|enum class) (?:HEDDLE_API )?(\w+)|using (\w+)|TORCH_MODULE\((\w+)|inline constexpr \w+ (\w+)"
    r"|[\w\[][^(=]*? (\w+)\("
)


def public_headers(root: Path) -> list[str]:
    return reached_from(root, "heddle.h")


def reached_from(root: Path, header: str) -> list[str]:
    """The header and those of Heddle that it brings in, each after the ones that it includes."""
    included = re.findall(r"^#include <heddle/(.*?)>", (root / header).read_text(), re.MULTILINE)
    return [*dict.fromkeys([*(inner for name in included for inner in reached_from(root, name)), header])]


def names_in(header: Path) -> list[str]:
    """The names that it declares in Heddle's namespaces, such as heddle::yaml::Node."""
    names: set[str] = set()
    namespaces: list[str] = []
    for line in header.read_text().splitlines():
        if opened := re.match(r"namespace (\S+) \{$", line):
            namespaces.append(opened[1])
        elif re.match(r"\}(  // namespace.*)?$", line) and (line != "}" or not namespaces[0].startswith("heddle")):
            namespaces.pop()
        elif namespaces and namespaces[0].startswith("heddle") and (found := DECLARATION.match(line)):
            names.add("::".join([*namespaces, *filter(None, found.groups())]))
    return sorted(names)
