"""The input that a trained model gets for a prompt, a file of texts, or images."""

import itertools
import json

import numpy as np
import pytest
from PIL import Image

from heddle.data.classifier import OPENING_BYTES
from heddle.data.messages import BadInputError
from heddle.data.prepare import prepare
from tiny_tokenizers import byte_level, integers, json_in, rows_in, sentencepiece, write_model


@pytest.fixture
def predict(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model", "output"):
        (tmp_path / name).mkdir()
    return lambda task, **keys: prepare({"predict": {"task": task, "model": "model", "output": "output"} | keys})


@pytest.fixture
def spell(predict):
    def run(prompt, chat=False, system=None):
        folder = predict("language_modelling", prompt=prompt, chat=chat, system=system)
        pieces = json_in(folder / "pieces.json")
        text = b"".join(bytes(pieces[token]) for token in integers(folder / "tokens.bin")).decode()
        return text, json_in(folder / "ends.json")

    return run


@pytest.fixture
def ask(predict, tmp_path):
    def run(name, content, **options):
        template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|eot|>{% endfor %}"
        write_model(tmp_path / "model", byte_level(), chat_template=template)
        (tmp_path / name).write_text(content)
        keys = {"path": name, "encoding": "utf-8", "text_column": "text", "chat": False, "system": None}
        folder = predict("language_modelling", **keys | options)
        pieces = json_in(folder / "pieces.json")
        spelt = (bytes(pieces[token]) for token in integers(folder / "tokens.bin"))
        return [b"".join(itertools.islice(spelt, row["length"])).decode() for row in json_in(folder / "prompts.json")]

    return run


def test_a_prompt_gets_the_leading_tokens_and_no_end(spell, tmp_path):
    assert spell("Café") == ("Café", [])
    write_model(tmp_path / "model", sentencepiece())
    assert spell("Café") == ("<s> Café", [1])
    assert spell("<s>Café") == ("<s>Café", [1])


def test_an_empty_prompt_needs_a_token_to_start_from(spell, tmp_path):
    with pytest.raises(BadInputError, match="the prompt is empty"):
        spell("")
    write_model(tmp_path / "model", byte_level())
    assert spell("")[0] == "<s>"
    write_model(tmp_path / "model", byte_level(), bos_token=None)
    assert spell("")[0] == "</s>"


def test_a_template_without_a_generation_prompt_gets_the_header_that_precedes_an_answer_in_training(spell, tmp_path):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|eot|>{% endfor %}"
    write_model(tmp_path / "model", byte_level(), chat_template=template)
    assert spell("Why?", chat=True) == ("user:Why?<|eot|>assistant:", [1, 6])


def test_a_chat_ends_with_the_generation_prompt(spell, tmp_path):
    write_model(tmp_path / "model", sentencepiece())
    with pytest.raises(BadInputError, match="has no chat template"):
        spell("Why?", chat=True)
    (tmp_path / "model/chat_template.jinja").write_text(
        "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}<|eot|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    assert spell("Why?", chat=True) == ("<s>user:Why?<|eot|>assistant:", [1, 6])
    assert spell("Why?", chat=True, system="Weave")[0] == "<s>system:Weave<|eot|>user:Why?<|eot|>assistant:"


LONG = "It is, " * 9 + "a warp"


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("lines.txt", f"What?\r\n\r\nreview\r\n{LONG}", ["What?", "review", LONG]),
        ("lines.txt", "Review, please\nIt is, a warp\n", ["Review, please", "It is, a warp"]),
        ("rows.csv", f'id,Review\n1,"{LONG}"\n2,\n3,It\n', [LONG, "", "It"]),
        ("table.txt", "review\tlabel\nIt\ta\n", ["It"]),
        ("rows.jsonl", '{"review": "It"}\n{"review": "It"}\n', ["It", "It"]),
    ],
)
def test_a_classifier_gets_each_row_or_line_in_order(predict, tmp_path, name, content, texts):
    write_model(tmp_path / "model", sentencepiece())
    (tmp_path / name).write_text(content)
    folder = predict("classification", path=name, encoding="utf-8", text_column="review", sequence_length="8")
    assert rows_in(folder) == [sentencepiece().encode(text).ids[:8] for text in texts]
    assert (folder / "openings.bin").read_bytes() == b"".join(t.encode().ljust(OPENING_BYTES, b"\0") for t in texts)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, r"cannot read a\.csv"), ("review\n", r"a\.csv holds no text"), ("b\nc", ".*no header")],
)
def test_a_file_without_texts_is_an_error(predict, tmp_path, content, message):
    write_model(tmp_path / "model", sentencepiece())
    if content:
        (tmp_path / "a.csv").write_text(content)
    with pytest.raises(BadInputError, match=f"^{message}"):
        predict("classification", path="a.csv", encoding="utf-8", text_column="review", sequence_length=8)


def test_images_keep_their_size_and_repeat_their_edges(predict, tmp_path, capsys):
    (tmp_path / "photos/été").mkdir(parents=True)
    wide, square = (
        np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8) for size in ((3, 21), (4, 4))
    )
    Image.fromarray(wide).save(tmp_path / "photos/a.png")
    Image.fromarray(square).save(tmp_path / "photos/été/b.png")
    (tmp_path / "photos/notes.txt").write_text("no image")

    folder = predict("autoencoder", path="photos", side_multiple=4)
    padded = np.pad(wide, ((0, 1), (0, 3), (0, 0)), mode="edge")
    assert (folder / "pixels.bin").read_bytes() == padded.tobytes() + square.tobytes()
    assert json_in(folder / "sizes.json") == [[4, 24], [4, 4]]
    names = [{"name": "a.png", "height": 3, "width": 21}, {"name": "été/b.png", "height": 4, "width": 4}]
    assert json_in(folder / "names.json") == names
    assert "skipped photos/notes.txt" in capsys.readouterr().err

    assert json_in(predict("autoencoder", path="photos/a.png", side_multiple="4") / "names.json") == names[:1]
    with pytest.raises(BadInputError, match="holds no image that can be read"):
        predict("autoencoder", path="photos/notes.txt", side_multiple=4)


ASKED = [{"role": "user", "content": "Why?"}]
TOLD = "system:Be brief.<|eot|>"


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("lines.txt", "Why?\n\n  Well, how?\n", {}, ["Why?", "  Well, how?"]),
        ("lines.txt", "Text, audio or video?\nWell, how?\n", {}, ["Text, audio or video?", "Well, how?"]),
        ("column.txt", "Prompt\nWell, how?\n", {}, ["Well, how?"]),
        ("list.json", json.dumps(["Why?", ASKED]), {}, ["Why?", "user:Why?<|eot|>assistant:"]),
        ("table.csv", "id,prompt,completion\n1,Why?,So.\n", {}, ["Why?"]),
        ("table.csv", "ask,text\nWhy?,no\n", {"text_column": "Ask"}, ["Why?"]),
        ("table.csv", "system,question\nBe brief.,Why?\n", {"chat": True}, [f"{TOLD}user:Why?<|eot|>assistant:"]),
        ("alpaca.jsonl", '{"instruction": "Add.", "input": "1 2"}', {}, ["user:Add.\n\n1 2<|eot|>assistant:"]),
        (
            "chats.jsonl",
            json.dumps({"messages": [*ASKED, {"role": "assistant", "content": "So."}]}),
            {"system": "Be brief."},
            [f"{TOLD}user:Why?<|eot|>assistant:"],
        ),
    ],
)
def test_each_row_of_a_file_is_asked_as_it_would_be_trained_on(ask, name, content, options, expected):
    assert ask(name, content, **options) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "Why?"}\n{"prompt": " "}', "rows.jsonl:2: this row has no 'prompt'"),
        ('{"query": "Why?"}\n{"query": "How?"}', "rows.jsonl:1: this row needs .*'prompt'"),
        ('{"prompt": "Who is this?", "image": "a.png"}', "rows.jsonl:1: a language model cannot take 'image'"),
        (json.dumps({"messages": ASKED, "context": "A loom."}), "'context' is not in this row's prompt"),
        (json.dumps({"messages": ASKED, "tools": [{"name": "clock"}]}), "leaves out all or part of the tools"),
    ],
)
def test_a_row_that_cannot_be_asked_whole_is_refused(ask, content, message):
    with pytest.raises(BadInputError, match=message):
        ask("rows.jsonl", content)


def test_a_message_names_the_programs_option_and_no_key_of_a_run(ask):
    with pytest.raises(BadInputError, match=r"not valid ascii; .* such as --encoding=cp1252"):
        ask("lines.txt", "Café", encoding="ascii")
