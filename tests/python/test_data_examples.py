"""A language model's examples, the data to score on, and the tokenizers that make them."""

import json

import pytest
import tokenizers
import transformers as hf
from PIL import Image

from heddle.data import builtin, parts
from heddle.data.messages import BadInputError
from heddle.data.tokenizer import pieces_of, pretrained_tokenizer
from heddle.data.vocabulary import TokenizerVocabulary
from tiny_tokenizers import (
    byte_level,
    downloaded,
    examples_in,
    integers,
    json_in,
    prepared,
    rows_in,
    sentencepiece,
    write_json_lines,
    write_model,
)

ROWS = [
    {"text": "What is a warp?"},
    {"text": "It is</s>"},
    {"prompt": "What is a weft?", "completion": " It crosses."},
    {"prompt": "What is ", "completion": "the warp"},
]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def rows(tmp_path):
    return write_json_lines(tmp_path / "rows.jsonl", ROWS)


def test_a_text_counts_whole_and_a_prompt_does_not(tmp_path, rows):
    folder = prepared(rows, write_model(tmp_path / "model", byte_level()))
    assert examples_in(folder) == [
        "What{ is a warp?</s>}",
        "It{ is</s>}",
        "What is a weft?{ It crosses.</s>}",
        "What is{ the warp</s>}",
    ]
    assert rows_in(folder)[3] == byte_level().encode("What is the warp</s>").ids


@pytest.mark.parametrize("typed", ["", "<s>"])
def test_plain_text_leaves_the_leading_token_to_its_windows(tmp_path, capsys, typed):
    (tmp_path / "text.txt").write_text(typed + " What is a warp?")
    folder = prepared(tmp_path / "text.txt", write_model(tmp_path / "model", sentencepiece()))
    assert (
        json_in(folder / "leading.json") + integers(folder / "tokens.bin")
        == sentencepiece().encode("What is a warp?").ids
    )
    assert not capsys.readouterr().err


def test_a_leading_token_that_a_row_has_itself_is_not_doubled(tmp_path):
    rows = write_json_lines(tmp_path / "rows.jsonl", [{"text": "<s>a b"}, {"prompt": "<s>a", "completion": " b"}])
    folder = prepared(rows, write_model(tmp_path / "model", sentencepiece()))
    assert examples_in(folder) == ["<s>{a b</s>}", "<s>a{ b</s>}"]


@pytest.mark.parametrize("kind", ["text", "pair", "chat"])
def test_a_long_row_is_tokenized_in_parts_with_the_same_result(tmp_path, monkeypatch, kind):
    question, answer = "What is a warp?\n" * 40, "It is the long thread\n" * 40
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    row = {"text": {"text": answer}, "pair": {"prompt": question, "completion": answer}, "chat": {"messages": turns}}[
        kind
    ]
    model = write_model(
        tmp_path / "model", byte_level(), chat_template="{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    )
    whole = prepared(write_json_lines(tmp_path / "whole.jsonl", [row]), model)

    for name, size in {"SHORTEST": 20, "BATCH_CHARACTERS": 50}.items():
        monkeypatch.setattr(parts, name, size)
    sizes, tokenize = [], TokenizerVocabulary.tokenize

    def measuring(self, texts, opens=True):
        sizes.append(sum(map(len, texts)))
        return tokenize(self, texts, opens)

    monkeypatch.setattr(TokenizerVocabulary, "tokenize", measuring)
    cut = prepared(write_json_lines(tmp_path / "cut.jsonl", [row]), model)
    assert max(sizes) < 150
    assert (rows_in(cut), examples_in(cut)) == (rows_in(whole), examples_in(whole))


def added(text, **keys):
    return {"content": text, "lstrip": False, "rstrip": False, "normalized": False, "special": True} | keys


@pytest.mark.parametrize("kind", ["PreTrainedTokenizerFast", "GPT2Tokenizer"])
@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({"added_tokens_decoder": {"1001": added("<b>", special=False), "1000": added("<a>", rstrip=True)}}, {}),
        ({"added_tokens_decoder": {"1": added("</s>", lstrip=True)}, "pad_token": "<b>", "mask_token": "<a>"}, {}),
        ({"additional_special_tokens": ["<b>", "<a>"]}, {}),
        ({"extra_special_tokens": ["<b>", "warp"], "sep_token": "<a>"}, {}),
        ({"extra_special_tokens": {"image_token": "<b>"}, "pad_token": "<a>"}, {}),
        ({"split_special_tokens": True}, {}),
        ({}, {"added_tokens.json": {"<a>": 1001, "<b>": 1000}}),
        ({}, {"special_tokens_map.json": {"eos_token": "<a>", "additional_special_tokens": ["<b>"]}}),
    ],
)
def test_tokens_that_only_the_tokenizers_other_files_list_have_the_ids_of_transformers(tmp_path, kind, settings, files):
    model = write_model(tmp_path / "model", byte_level(), tokenizer_class=kind, unk_token="<s>", **settings)
    for name, content in files.items():
        (model / name).write_text(json.dumps(content))
    text, judge = "It <a> is<b> a warp </s> It", hf.AutoTokenizer.from_pretrained(model)
    folder = prepared(write_json_lines(tmp_path / "rows.jsonl", [{"text": text}]), model)
    assert rows_in(folder) == [[*judge(text).input_ids, judge.eos_token_id]]


def test_the_tokenizers_leading_tokens_open_each_example_and_its_trailing_ones_are_not_doubled(tmp_path, rows):
    tokenizer = sentencepiece()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    folder = prepared(rows, write_model(tmp_path / "model", tokenizer))
    assert examples_in(folder)[:3] == [
        "<s>{ What is a warp?</s>}",
        "<s>{ It is</s>}",
        "<s> What is a weft?{ It crosses.</s>}",
    ]


def test_a_blank_line_ends_an_example_where_there_is_no_end_token(tmp_path):
    rows = write_json_lines(tmp_path / "rows.jsonl", [{"text": "a"}, {"prompt": "Café", "completion": " é"}] * 3)
    for kind in ("bytes", "bpe"):
        folder = prepared(rows, tokenizer=kind)
        assert examples_in(folder) == ["a{\n\n}", "Café{ é\n\n}"] * 3
        assert json_in(folder / "ends.json") == []
    assert [*"Café".encode()] in json_in(folder / "pieces.json")


def test_a_row_with_nothing_to_predict_is_left_out(tmp_path):
    rows = write_json_lines(tmp_path / "rows.jsonl", [{"text": "</s>"}, {"prompt": "", "completion": "It"}])
    assert examples_in(prepared(rows, write_model(tmp_path / "model", byte_level()))) == ["It{</s>}"]


def test_a_plain_file_beside_a_table_is_one_example_however_long(tmp_path, monkeypatch):
    for name, size in {"SHORTEST": 20, "BATCH_CHARACTERS": 50}.items():
        monkeypatch.setattr(parts, name, size)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.txt").write_text("It crosses the warp.\n" * 30)
    write_json_lines(tmp_path / "data/b.jsonl", ROWS[:1])
    folder = prepared(tmp_path / "data", write_model(tmp_path / "model", sentencepiece()))
    assert examples_in(folder) == ["<s>{ " + "It crosses the warp.\n" * 30 + "</s>}", "<s>{ What is a warp?</s>}"]


def test_generation_stops_at_each_end_token_that_the_model_names(tmp_path):
    (tmp_path / "text.txt").write_text("It is")
    model = write_model(tmp_path / "model", byte_level(), eos_token={"content": "</s>"})
    for config in ('{"text_config": {"eos_token_id": 3}}', '{"eos_token_id": 3, "text_config": {"eos_token_id": 6}}'):
        (model / "config.json").write_text(config)
        assert json_in(prepared(tmp_path / "text.txt", model) / "ends.json") == [1, 3]
    (model / "config.json").write_text('{"eos_token_id": 3}')
    assert json_in(prepared(tmp_path / "text.txt", model) / "ends.json") == [1, 3]
    (model / "generation_config.json").write_text('{"eos_token_id": [6, 3]}')
    assert json_in(prepared(tmp_path / "text.txt", model) / "ends.json") == [1, 3, 6]


@pytest.mark.parametrize(("make", "space"), [(byte_level, ""), (sentencepiece, " ")])
def test_the_pieces_spell_the_text(make, space):
    tokenizer, text = make(), "What is  a café, 織\n<é>"
    tokenizer.add_tokens(["<é>"])
    pieces = pieces_of(tokenizer)
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    assert b"".join(bytes(pieces[token]) for token in ids).decode() == space + text


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_an_old_llama_tokenizer_has_the_tokens_of_transformers(tmp_path, settings):
    model = write_model(tmp_path / "model", sentencepiece(is_old=True), tokenizer_class="LlamaTokenizer", **settings)
    for text in ("What is</s>It is</s> a warp", " It"):
        assert pretrained_tokenizer(model).encode(text).ids == hf.AutoTokenizer.from_pretrained(model)(text).input_ids


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("FacebookAI/roberta-base", {}),
        ("FacebookAI/roberta-base", {"add_prefix_space": True}),
        ("distilbert/distilbert-base-uncased", {}),
    ],
)
def test_a_classifier_has_the_tokens_of_transformers(tmp_path, name, settings):
    source = downloaded(name, with_weights=False)
    for file in ("config.json", "tokenizer.json"):
        (tmp_path / file).symlink_to(source / file)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(json_in(source / "tokenizer_config.json") | settings))
    texts = ["Hello,  Café 織!\nIt's", "warp " * 30]
    rows = write_json_lines(tmp_path / "rows.jsonl", [{"text": text, "label": len(text)} for text in texts])
    folder = prepared(rows, task="classification", config=tmp_path / "config.json")
    expected = hf.AutoTokenizer.from_pretrained(tmp_path)(texts, truncation=True, max_length=16).input_ids
    assert rows_in(folder) == expected


def test_a_fresh_model_takes_the_tokenizer_beside_its_config(tmp_path, rows):
    model = write_model(tmp_path / "model", byte_level())
    (model / "small.json").write_text('{"eos_token_id": 3}')
    folder = prepared(rows, config=model / "small.json", tokenizer="pretrained")
    assert not (folder / "model").is_symlink()
    assert {file.name for file in (folder / "model").iterdir()} == {
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    assert json_in(folder / "model/config.json") == {"eos_token_id": 3}
    assert (folder / "tokenizer.json").read_bytes() == (model / "tokenizer.json").read_bytes()
    assert examples_in(folder)[1] == "It{ is</s>}"

    (model / "small.json").write_text('{"eos_token_id": 6}')
    assert json_in(prepared(rows, config=model / "small.json", tokenizer="pretrained") / "ends.json") == [1, 6]
    (model / "tokenizer.json").unlink()
    with pytest.raises(BadInputError, match=r"model\.config: there is no tokenizer\.json beside .*small\.json"):
        prepared(rows, config=model / "small.json", tokenizer="pretrained")
    assert not (prepared(rows, config=model / "small.json") / "model").exists()


def test_the_built_in_questions_are_many_and_short():
    answers = builtin.python_questions()
    assert len(answers) >= 1000
    assert answers["What does os.path.join do in Python?"].startswith("Join two or more pathname components")
    assert all(answer.endswith(".") and len(answer.split()) < 50 for answer in answers.values())


def test_the_built_in_questions_are_chats_for_a_model_with_a_template(tmp_path, monkeypatch):
    monkeypatch.setattr(builtin, "python_questions", lambda: {"What?": "It is."})
    model = write_model(tmp_path / "model", byte_level())
    assert examples_in(prepared(None, model, builtin="python_questions")) == ["What?{ It is.</s>}"]
    (model / "chat_template.jinja").write_text("{% for m in messages %}<s>{{ m.content }}<|eot|>{% endfor %}")
    assert examples_in(prepared(None, model, builtin="python_questions")) == ["<s>What?<|eot|><s>{It is.<|eot|>}"]


def test_the_data_to_score_on_has_its_own_form_and_teaches_the_bpe_nothing(tmp_path):
    (tmp_path / "text.txt").write_text("warp and weft\n" * 9)
    scored = write_json_lines(tmp_path / "eval.jsonl", [{"prompt": "silk", "completion": " silk"}] * 9)
    alone = prepared(tmp_path / "text.txt", tokenizer="bpe", eval_path=None)
    folder = prepared(tmp_path / "text.txt", tokenizer="bpe", eval_path=scored)
    assert not (alone / "eval").exists()
    assert all((folder / name).read_bytes() == (alone / name).read_bytes() for name in ("tokenizer.json", "tokens.bin"))
    assert examples_in(folder / "eval", folder) == ["silk{ silk\n\n}"] * 9

    write_json_lines(scored, [{"text": "flax"}])
    folder = prepared(tmp_path / "text.txt", tokenizer="bpe", eval_path=scored)
    assert examples_in(folder / "eval", folder) == ["f{lax\n\n}"]


def test_a_classifier_may_be_scored_on_one_label(tmp_path):
    (tmp_path / "rows.csv").write_text("text,label\nWhat,a\nIt,b\n")
    (tmp_path / "eval.csv").write_text("text,label\nIt is,b\n")
    model = write_model(tmp_path / "model", byte_level())
    folder = prepared(tmp_path / "rows.csv", model, "classification", eval_path=tmp_path / "eval.csv") / "eval"
    assert (json_in(folder / "classes.json"), integers(folder / "labels.bin")) == (["b"], [0])
    assert rows_in(folder) == [byte_level().encode("It is").ids]


def test_an_autoencoder_that_holds_nothing_out_needs_one_image_in_each_folder(tmp_path):
    for name, size in {"train": (4, 4), "eval": (8, 4)}.items():
        (tmp_path / name).mkdir()
        Image.new("RGB", size, (1, 2, 3)).save(tmp_path / name / "a.png")
    folder = prepared(tmp_path / "train", task="autoencoder", image_size=2, eval_path=tmp_path / "eval")
    assert (json_in(folder / "sizes.json"), json_in(folder / "eval/sizes.json")) == ([[2, 2]], [[2, 4]])
    assert (folder / "eval/pixels.bin").read_bytes() == b"\1\2\3" * 8


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot read"), ("[]", ".* holds no text"), ('{"text": "a"}\n{', ".*:2: not valid")]
)
def test_a_fault_in_the_data_to_score_on_names_its_key(tmp_path, rows, content, message):
    if content:
        (tmp_path / "eval.jsonl").write_text(content)
    with pytest.raises(BadInputError, match=rf"^data\.eval_path: {message}"):
        prepared(rows, eval_path=tmp_path / "eval.jsonl")
