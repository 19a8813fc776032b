"""Data for runs without the user's own. The text is the Python Software Foundation's, under the PSF licence."""

import ast
import importlib.util
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from heddle.data.labelled import Example

LIBRARY = Path(sysconfig.get_path("stdlib"))

# A docstring answers a question if it opens with a sentence of plain words, without a signature or an example.
FIRST_SENTENCE = re.compile(r"[A-Z][^=>:]{20,200}?(?<!\.[a-z])(?<!\.)\.(?= [A-Z]|$)")
PUBLIC_NAMES = {"posixpath": "os.path", "genericpath": "os.path"}


def python_docs() -> str:
    """The language reference, as `help()` shows it. Some topics repeat others, and held-out text must be unseen."""
    paragraphs = (paragraph for _, text in sorted(topics.items()) for paragraph in text.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def source_files(folder: Path) -> Iterator[str]:
    skipped = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
    for file in sorted(folder.rglob("*.py")):
        if skipped.isdisjoint(file.relative_to(LIBRARY).parts):
            yield file.read_text("utf-8", errors="replace")


def python_source() -> Iterator[str]:
    """The standard library's code, a file at a time."""
    for number, source in enumerate(source_files(LIBRARY)):
        yield "\n" + source if number else source


def docstrings_by_package() -> list[Example]:
    """The standard library's docstrings, each labelled with the package that it comes from."""
    examples = {}
    for package in ("asyncio", "email", "http", "importlib", "logging", "unittest", "urllib", "xml"):
        for source in source_files(LIBRARY / package):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                    text = " ".join((ast.get_docstring(node) or "").split())
                    if text.count(" ") >= 4:
                        examples[text] = Example(text, package)
    return list(examples.values())


def questions_about(parent: ast.Module | ast.ClassDef, prefix: str) -> Iterator[tuple[str, str]]:
    for node in parent.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and not node.name.startswith("_"):
            name, paragraph = f"{prefix}.{node.name}", (ast.get_docstring(node) or "").partition("\n\n")[0]
            if sentence := FIRST_SENTENCE.match(" ".join(paragraph.split())):
                question = f"What is {name}" if isinstance(node, ast.ClassDef) else f"What does {name} do"
                yield f"{question} in Python?", sentence[0]
            if isinstance(node, ast.ClassDef):
                yield from questions_about(node, name)


def python_questions() -> dict[str, str]:
    """Questions about the standard library's public names, each answered by the first sentence of its docstring."""
    answers: dict[str, str] = {}
    for file in sorted([*LIBRARY.glob("[a-z]*.py"), *LIBRARY.glob("[a-z]*/__init__.py")]):
        module = file.relative_to(LIBRARY).parts[0].removesuffix(".py")
        answers.update(questions_about(ast.parse(file.read_bytes()), PUBLIC_NAMES.get(module, module)))
    return answers


def photographs() -> list[Path]:
    """The photographs that come with scikit-image, whose documentation of `skimage.data` credits each."""
    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        raise ModuleNotFoundError(name="skimage")
    names = "astronaut brick camera chelsea coffee coins grass hubble_deep_field ihc motorcycle_left retina rocket"
    folder = Path(package.origin).parent / "data"
    return [path for path in sorted(folder.iterdir()) if path.stem in names.split()]
