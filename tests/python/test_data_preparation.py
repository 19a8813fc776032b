"""The prepared files: their contents, their cache, and the memory that writing them takes."""

import io
import json
import random
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pyarrow.parquet
import pytest
import tokenizers

from conftest import ROOT
from heddle.data import parts, source
from heddle.data.classifier import OPENING_BYTES
from heddle.data.messages import BadInputError, show_warnings
from heddle.data.prepare import main
from heddle.data.tokens import write_tokens
from tiny_tokenizers import integers, sentencepiece

PYTHON = ROOT / "python"
END = "<|endoftext|>"


def config_of(path, task="language_modelling", tokenizer="bytes"):
    data = {"path": str(path), "encoding": "utf-8", "tokenizer": tokenizer, "sequence_length": "8"}
    columns = {"text_column": "text", "label_column": "label"} if task == "classification" else {}
    return {"task": task, "model": {"pretrained": None, "vocab_size": "300"}, "data": data | columns}


def prose(words, gaps=(" ", " ", ", ", ".\n", "\n\n  ")):
    choose = random.Random(0)
    return "".join(choose.choice(("warp", "weft", "café", "12")) + choose.choice(gaps) for _ in range(words))


@pytest.fixture
def tokenizer():
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([prose(500)], vocab_size=300, special_tokens=[END], show_progress=False)
    return tokenizers.Tokenizer.from_str(bpe.to_str())


@pytest.fixture
def write(tmp_path):
    def run(name, content, tokenizer=None, task="language_modelling"):
        (tmp_path / name).write_text(content, "utf-8")
        write_tokens(config_of(tmp_path / name, task, "pretrained" if tokenizer else "bytes"), tokenizer, tmp_path)
        return integers(tmp_path / "tokens.bin")

    return run


def test_plain_files_make_one_stream_with_a_separator_between_them(tmp_path, tokenizer):
    (tmp_path / "texts").mkdir()
    for name, content in {"a.txt": "Café", "b.txt": "warp", "info.json": '{"files": 2}'}.items():
        (tmp_path / "texts" / name).write_text(content, "utf-8")

    def write(kind):
        write_tokens(config_of(tmp_path / "texts", tokenizer=kind), tokenizer, tmp_path)
        assert not (tmp_path / "counted.bin").exists()
        return integers(tmp_path / "tokens.bin")

    assert bytes(write("bytes")).decode() == "Café\n\nwarp"
    assert tokenizer.decode(write("pretrained")) == "Café\n\nwarp"
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps({"eos_token_id": tokenizer.token_to_id(END)}))
    assert write("pretrained") == tokenizer.encode(f"Café{END}warp").ids


@pytest.mark.parametrize("is_old", [False, True])
def test_the_parts_of_a_stream_gain_no_space_under_sentencepiece(write, tmp_path, monkeypatch, is_old):
    monkeypatch.setattr(parts, "SHORTEST", 50)
    tokens = write("story.txt", prose(200), sentencepiece(is_old))
    pieces = json.loads((tmp_path / "pieces.json").read_text())
    assert b"".join(bytes(pieces[token]) for token in tokens).decode() == prose(200)


@pytest.mark.parametrize("gaps", [(" ", ".\n", " \n\n  "), (" ", "  ", ", ")], ids=["lines", "one line"])
def test_a_text_in_parts_has_the_tokens_of_the_whole(write, monkeypatch, tokenizer, gaps):
    for name, size in {"SHORTEST": 50, "LONGEST": 200, "BATCH_CHARACTERS": 999}.items():
        monkeypatch.setattr(parts, name, size)
    text = prose(3000, gaps)
    assert write("story.txt", text, tokenizer) == tokenizer.encode(text).ids
    assert list(parts.parts_of(iter(text))) == list(parts.parts_of([text]))
    assert max(map(len, parts.parts_of([text + "a" * 999]))) <= 200


def test_a_fault_met_while_training_a_bpe_is_reported(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "a"}\n{"text": \n')
    with pytest.raises(BadInputError, match=r"rows\.jsonl:2: not valid JSON"):
        write_tokens(config_of(tmp_path / "rows.jsonl", tokenizer="bpe"), None, tmp_path)


def test_a_classifiers_files_agree_row_by_row_and_its_classes_are_sorted(write, tmp_path, monkeypatch, tokenizer):
    monkeypatch.setattr(parts, "BATCH_ITEMS", 2)
    rows = [("warp \n weft", "z"), ("weft " * 40 + "warp", "a"), ("織" * 99, "m"), ("12", "z"), ("café", "a")]
    content = json.dumps([{"text": text, "label": label} for text, label in rows])
    expected = [tokenizer.encode(text).ids[:8] for text, _ in rows]
    assert write("rows.json", content, tokenizer, "classification") == [token for row in expected for token in row]
    assert integers(tmp_path / "lengths.bin") == [*map(len, expected)]
    assert json.loads((tmp_path / "classes.json").read_text()) == ["a", "m", "z"]
    assert integers(tmp_path / "labels.bin") == [2, 0, 1, 2, 0]
    openings = ["warp weft", "weft " * 16, "織" * 42, "12", "café"]
    assert (tmp_path / "openings.bin").read_bytes() == b"".join(
        o.encode().ljust(OPENING_BYTES, b"\0") for o in openings
    )


@pytest.mark.parametrize(("side", "part"), [("right", slice(8)), ("left", slice(-8, None))])
def test_a_classifier_counts_the_texts_that_it_cuts(write, tmp_path, capsys, tokenizer, side, part):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/tokenizer_config.json").write_text(json.dumps({"truncation_side": side}))
    texts = ["warp", prose(20).strip(), prose(2000).strip()]
    expected = [token for text in texts for token in tokenizer.encode(text).ids[part]]
    content = json.dumps([{"text": text, "label": number} for number, text in enumerate(texts)])
    assert write("rows.json", content, tokenizer, "classification") == expected
    show_warnings(tmp_path)
    assert "2 of 3 texts were cut at data.sequence_length = 8" in capsys.readouterr().err


def test_control_characters_are_shown_as_text(write, tmp_path, capsys, tokenizer):
    write("\x1b]0;x\x07\n.csv", "text,label\na,\x1b[2Jx\x9b\n" + "b,y\n" * 3, tokenizer, "classification")
    show_warnings(tmp_path)
    shown = capsys.readouterr().err
    assert shown.removesuffix("\n").isprintable()
    assert r"\x1b]0;x\x07\n.csv:2: warning: no other row has the label '\x1b[2Jx\x9b'" in shown


ROW = {"text": prose(300), "label": "a"}
LARGE = {
    "story.txt": ("language_modelling", lambda rows: ROW["text"] * rows),
    "line.txt": ("language_modelling", lambda rows: ROW["text"].replace("\n", " ") * rows),
    "rows.jsonl": ("language_modelling", lambda rows: (json.dumps(ROW) + "\n") * rows),
    "array.json": ("classification", lambda rows: json.dumps([ROW] * rows + [ROW | {"label": "b"}])),
    "rows.tsv": ("classification", lambda rows: "text\tlabel\n" + f'"{ROW["text"]}"\ta\n' * rows + "x\tb\n"),
}


@pytest.mark.parametrize("name", LARGE)
def test_python_holds_no_more_of_a_large_file_than_of_a_small_one(tmp_path, monkeypatch, tokenizer, name):
    for constant, size in {"SHORTEST": 1000, "LONGEST": 2000, "BATCH_CHARACTERS": 9999}.items():
        monkeypatch.setattr(parts, constant, size)
    monkeypatch.setattr("heddle.data.readers.text.CHUNK", 4096)
    task, content_of = LARGE[name]

    def peak(rows):
        (tmp_path / name).write_text(content_of(rows), "utf-8")
        tracemalloc.start()
        try:
            write_tokens(config_of(tmp_path / name, task), tokenizer, tmp_path)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(25) > 0.8 * peak(100)


def test_the_fingerprint_follows_the_files_and_the_keys(tmp_path):
    config, file = config_of(tmp_path), tmp_path / "a.txt"
    file.write_text("warp")
    first = source.fingerprint(config)
    assert source.fingerprint(config) == first
    assert source.fingerprint(config | {"data": config["data"] | {"text_column": "body"}}) != first
    file.write_text("warp and weft")
    second = source.fingerprint(config)
    (tmp_path / "b.txt").write_text("weft")
    assert len({repr(first), repr(second), repr(source.fingerprint(config))}) == 3


@pytest.fixture
def prepare(tmp_path, offline):
    """Runs the entry point without any installed package, beside a folder that is also named `heddle`."""
    (tmp_path / "heddle").mkdir()
    (tmp_path / "heddle/__init__.py").write_text("raise SystemExit('the wrong package')")

    def run(name):
        command = [sys.executable, "-S", PYTHON / "heddle/data/prepare.py"]
        config = json.dumps(config_of(name))
        return subprocess.run(command, input=config, cwd=tmp_path, env=offline, capture_output=True, text=True)

    return run


def test_a_csv_file_needs_no_package_and_its_warnings_come_in_every_run(prepare, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/rows.csv").write_text("text,note\nwarp,\n")
    (tmp_path / "set/info.json").write_text("{}")
    first, second = prepare("set"), prepare("set")
    assert first.returncode == 0, first.stderr
    assert (first.stdout, first.stderr) == (second.stdout, second.stderr)
    assert first.stderr.count("skipped set/info.json") == 1


@pytest.mark.parametrize(
    ("name", "head", "package"),
    [
        ("rows.parquet", b"PAR1\x15", "pyarrow"),
        ("rows.zst", b"\x28\xb5\x2f\xfd", "pyarrow"),
        ("rows.xlsx", b"PK\x03\x04", "openpyxl"),
    ],
)
def test_a_missing_package_is_named(prepare, tmp_path, name, head, package):
    (tmp_path / name).write_bytes(head)
    done = prepare(name)
    assert (done.returncode, done.stderr) == (4, f"heddle: this run needs the Python package {package}\n")


def test_a_chat_names_the_packages_that_it_lacks(tmp_path, monkeypatch, capsys):
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    request = {
        "task": "language_modelling",
        "model": str(tmp_path),
        "output": str(tmp_path),
        "prompt": "",
        "chat": True,
        "system": None,
    }
    monkeypatch.setattr("signal.signal", lambda *_: None)
    for package in ("transformers", "jinja2"):
        monkeypatch.setitem(sys.modules, package, None)
        monkeypatch.setattr("sys.stdin", io.StringIO(json.dumps({"predict": request})))
        assert main() == 4
        assert capsys.readouterr().err == f"heddle: this run needs the Python package {package}\n"


def test_standard_input_is_not_taken_for_data(prepare):
    assert "cannot read standard input" in prepare("/dev/stdin").stderr


@pytest.mark.parametrize(
    ("action", "status", "message"),
    [("rm hidden/pyarrow.py", 0, ""), ("true", 4, "package pyarrow"), ("false", 3, "package pyarrow")],
    ids=["it works", "it does not help", "it fails"],
)
def test_a_missing_package_is_installed_once_and_preparation_goes_on(tmp_path, offline, action, status, message):
    """A stand-in takes the place of pip, and a module that hides pyarrow takes that of its absence."""
    pyarrow.parquet.write_table(pyarrow.table({"text": ["warp", "weft"]}), tmp_path / "rows.parquet")
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/pyarrow.py").write_text("raise ModuleNotFoundError(name='pyarrow')")
    (tmp_path / "installer").write_text(f'#!/bin/sh\necho "$1" | tee -a installed\n{action}\n')
    (tmp_path / "installer").chmod(0o755)
    request = config_of("rows.parquet")
    request["data"]["text_column"] = "text"
    (tmp_path / "request").write_text(json.dumps(request))
    path = f"{Path(sys.executable).parent}:{offline['PATH']}"
    variables = offline | {"HEDDLE_INSTALLER": "./installer", "PYTHONPATH": "hidden", "PATH": path}
    with (tmp_path / "request").open() as stdin:
        command = [sys.executable, PYTHON / "heddle/data/prepare.py"]
        done = subprocess.run(command, stdin=stdin, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == status and message in done.stderr, done.stderr
    assert (tmp_path / "installed").read_text() == "pyarrow\n"
    assert Path(done.stdout.strip(), "tokens.bin").exists() == (status == 0)


def test_the_script_starts_the_program_once_with_an_installer(tmp_path):
    """Stand-ins take the place of the build and of the program."""
    scripts = shutil.copytree(PYTHON.parent / "scripts", tmp_path / "scripts")
    with (scripts / "setup.sh").open("a") as setup:
        setup.write('build=.\nbuild() { :; }\npip_install() { echo "installs $*"; }\n')
    (tmp_path / "heddle-finetune").write_text('#!/bin/sh\necho "$@"\n"$HEDDLE_INSTALLER" "tokenizers<1"\n')
    (tmp_path / "heddle-finetune").chmod(0o755)
    printed = subprocess.check_output([scripts / "finetune", "--gpus", "1", "train.steps=3"], cwd=tmp_path, text=True)
    assert printed.replace(f"{tmp_path}/", "").splitlines() == [
        "configs/distilgpt2.yaml --gpus 1 train.steps=3 --fallback=configs/bytes.yaml",
        "installs tokenizers<1",
    ]
