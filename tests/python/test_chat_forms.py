"""The forms in which people have chats give the tokens of the clean form, or a message that names the cause."""

import csv
import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from heddle.data.messages import BadInputError
from tiny_tokenizers import byte_level, examples_in, prepared, write_json_lines, write_model

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<s>{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}</s>"
    "{% endfor %}{{ '<s>assistant:' if add_generation_prompt }}"
)
TEXTS = ["S", "Q\n\nI", "A's é"]
EXPECTED = "<s>system:S</s><s>user:Q\n\nI</s><s>assistant:{A's é</s>}"


def turns(roles=("system", "user", "assistant"), keys=("role", "content"), content=str):
    return [dict(zip(keys, (role, content(text)), strict=True)) for role, text in zip(roles, TEXTS, strict=True)]


def write_csv(file, rows, spell=str):
    """By default, a nested value is spelt as pandas does it."""
    with file.open("w", newline="") as stream:
        cells = [[cell if isinstance(cell, str) else spell(cell) for cell in row.values()] for row in rows]
        csv.writer(stream).writerows([rows[0].keys(), *cells])


WRITERS = {
    "rows.jsonl": write_json_lines,
    "pandas.csv": write_csv,
    "json.csv": lambda file, rows: write_csv(file, rows, json.dumps),
    "rows.parquet": lambda file, rows: pq.write_table(pa.Table.from_pylist(rows), file),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run(*rows, name="rows.jsonl", template=TEMPLATE, **keys):
        if rows:
            WRITERS[name](tmp_path / name, rows)
        model = write_model(tmp_path / "model", byte_level(), chat_template=template)
        return examples_in(prepared(tmp_path / name, model, **keys))

    return run


SHAREGPT = turns(("system", "human", "gpt"), ("from", "value"))
FORMS = [
    {"messages": turns()},
    {"messages": turns(("System", "USER", " Assistant"))},
    {"messages": turns(("developer", "human", "model"))},
    {"messages": turns(content=lambda text: [{"type": "text", "value": text}])},
    {"messages": turns(content=lambda text: [{"type": "input_text", "text": part} for part in (text[0], text[1:])])},
    {"messages": turns(keys=("role", "parts"), content=lambda text: [{"text": text}])},
    {"messages": [turn | {"weight": 1, "tool_calls": [], "refusal": None, "id": 7} for turn in turns()], "label": True},
    {"messages": [json.dumps(turn) for turn in turns()], "tools": None},
    {"messages": turns()[1:], "system": "S"},
    {"messages": turns(), "system": "S"},
    {"messages": turns(), "system": ""},
    {"id": 1, "conversations": SHAREGPT},
    {"conversations": SHAREGPT[1:], "System": "S", "tools": "[]"},
    {"conversation": turns()},
    {"messages": turns(), "context": "Q I", "choices": ["Q", "I"]},
    {"text": turns()},
    {"prompt": turns()[:2], "completion": turns()[2:]},
    {"prompt": turns()[:2], "completion": TEXTS[2]},
    {"prompt": TEXTS[1], "completion": turns()[2:], "system": "S"},
    {"instruction": "Q", "input": "I", "output": TEXTS[2], "system": "S"},
    {"instruction": TEXTS[1], "input": "", "output": TEXTS[2], "system": "S", "history": []},
    {"instruction": "Q", "question": "I", "output": TEXTS[2], "system": "S"},
    {"instruction": "Q", "context": "I", "response": TEXTS[2], "system_prompt": "S", "category": "qa"},
]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("row", FORMS)
def test_each_form_in_each_format_gives_the_clean_chat(read, name, row):
    assert read(row, name=name) == [EXPECTED]


def test_the_text_column_may_name_a_column_of_chats(read):
    assert read({"dialog": SHAREGPT[1:], "system": "S"}, name="pandas.csv", text_column="dialog") == [EXPECTED]
    with pytest.raises(BadInputError, match=r":1: 'label' is False"):
        read({"dialog": SHAREGPT, "label": False}, text_column="dialog")


def test_alpacas_history_comes_before_its_instruction(read):
    row = {"instruction": "c", "output": "d", "history": [["a", "b"]]}
    assert read(row) == ["<s>user:a</s><s>assistant:b</s><s>user:c</s><s>assistant:{d</s>}"]


def test_alpacas_row_is_a_prompt_and_a_completion_to_a_model_without_a_template(read):
    assert read({"instruction": "Q", "input": "I", "output": "A"}, template=None) == ["Q\n\nI{\n\nA</s>}"]


@pytest.mark.parametrize("columns", [("Question", "Answer"), ("prompt", "response"), ("input", "output")])
def test_other_pairs_of_columns_are_a_prompt_and_a_completion(read, columns):
    assert read(dict(zip(columns, ("Q", " A"), strict=True)), name="pandas.csv") == ["Q{ A</s>}"]


def test_a_pair_keeps_its_system_text_and_its_context(read):
    assert read({"question": "Q", "context": "C", "answer": " A", "system": "S"}) == ["S\n\nQ\n\nC{ A</s>}"]
    assert read({"question": "Q", "instruction": "I", "answer": " A"}) == ["I\n\nQ{ A</s>}"]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("row", [{"messages": turns()}, {"prompt": "Q", "completion": "A"}], ids=["chat", "pair"])
@pytest.mark.parametrize("other", [{"context": "A loom."}, {"choices": ["Q", "wool"]}], ids=["text", "list"])
def test_a_finished_prompt_is_not_read_without_its_context(read, name, row, other):
    with pytest.raises(BadInputError, match=f"the text of '{next(iter(other))}' is not in this row's prompt"):
        read(row | other, name=name)


def test_a_question_is_not_read_without_its_choices(read):
    with pytest.raises(BadInputError, match=r":1: 'choices' must be one value"):
        read({"question": "Q", "choices": ["a", "b"], "answer": 1})


def test_json_that_is_no_chat_stays_text(read):
    people = '[{"name": "Ada", "role": "weaver"}]'
    assert read({"prompt": "Who?", "completion": people}, name="pandas.csv") == ["Who?{" + people + "</s>}"]


def test_a_text_may_have_any_label(read):
    assert read({"text": "It is", "label": 0}) == ["It{ is</s>}"]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"train": False}])
def test_a_turn_of_weight_0_does_not_count(read, mark):
    _, question, answer = turns()
    (example,) = read({"messages": [question, answer | mark, question, answer]})
    assert example == "<s>user:Q\n\nI</s><s>assistant:A's é</s>" + EXPECTED.removeprefix("<s>system:S</s>")


FUNCTION = {"name": "f", "arguments": '{"x": 1}'}
TOOL = {"name": "f", "description": "D"}


@pytest.mark.parametrize(
    ("call", "result", "tools"),
    [
        (
            {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": FUNCTION}]},
            {"role": "tool", "content": '{"y": 2}'},
            {"tools": [{"type": "function", "function": TOOL}]},
        ),
        (
            {"role": "assistant", "function_call": FUNCTION},
            {"role": "function", "name": "f", "content": {"y": 2}},
            {"functions": [TOOL]},
        ),
        (
            {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
            {"from": "observation", "value": '{"y": 2}'},
            {"tools": json.dumps([{"type": "function", "function": TOOL}])},
        ),
        (
            {"role": "ai", "content": "", "toolCalls": '[{"name": "f", "args": {"x": 1}}]'},
            {"role": "tool", "content": [{"type": "text", "text": '{"y": 2}'}]},
            {"functions": [TOOL]},
        ),
    ],
)
def test_each_form_of_a_call_gives_the_same_chat(read, call, result, tools):
    assert read({"messages": [turns()[1], call, result, turns()[2]]} | tools) == [
        '[{"type": "function", "function": {"name": "f", "description": "D"}}]<s>user:Q\n\nI</s>'
        '<s>assistant:{f{"x": 1}</s>}<s>tool:{"y": 2}</s><s>assistant:{A\'s é</s>}'
    ]


def calling(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"messages": [turns()[1], {"role": "assistant", "tool_calls": [call]}]}


def test_parquet_gives_what_json_lines_gives(read):
    tools = [[{"name": "f", "parameters": {key: {"type": "integer"}}}] for key in "xy"]
    rows = [calling({key: 1}) | {"tools": tool, "text": None} for key, tool in zip("xy", tools, strict=True)]
    rows.append({"messages": None, "tools": None, "text": "It is"})
    assert read(*rows, name="rows.parquet") == read(*rows)
    assert read(*rows)[0].endswith('{f{"x": 1}</s>}')


def test_a_date_that_parquet_has_made_of_an_argument_is_refused(read):
    with pytest.raises(BadInputError, match=r"row 1: a call's arguments must hold only JSON's values"):
        read(calling({"day": datetime.date(2020, 1, 2)}), name="rows.parquet")


@pytest.mark.parametrize("name", ["rows.jsonl", "pandas.csv"])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": turns(), "label": False}, "'label' is False, which marks an answer that the model should not"),
        ({"prompt": "a", "completion": "b", "label": False}, "'label' is False"),
        ({"conversations": SHAREGPT, "image": "a.png"}, "a language model cannot take 'image'"),
        ({"messages": [turn | {"weight": 0} for turn in turns()]}, "'messages' has no turn with the role 'assistant'"),
        ({"messages": [turn | {"weight": 0.5} for turn in turns()]}, "a message's 'weight' must be 0 or 1"),
        ({"messages": turns(content=lambda _: [{"type": "image_url"}])}, "a message needs a 'role' and a 'content'"),
        ({"messages": turns(content=lambda _: None)}, "a message needs a 'role' and a 'content'"),
        ({"messages": turns(), "chat_template_kwargs": "think"}, "'chat_template_kwargs' must be a JSON object"),
        ({"prompt": "a", "completion": ""}, "this row has no 'completion'.*remove the row"),
        ({"text": "", "conversations": SHAREGPT}, "this row's 'text' is blank, so its 'conversations' would be lost"),
        ({"instruction": "a", "output": " "}, "this row has no 'output'"),
        ({"prompt": turns()[:2], "completion": "\n"}, "this row has no 'completion'"),
        ({"messages": [*turns(content=lambda _: " "), *turns()[1:]]}, "message 3 .* is blank.*remove the row"),
        ({"messages": turns(content=lambda _: "<think>\n</think>")}, "message 3 .* is blank"),
        (calling('{"x": '), "a call needs a 'name', and 'arguments' that are an object"),
        ({"prompt": str(turns()[:2]).replace("}, {", "}\n {"), "completion": "b"}, "'prompt' must be a JSON list"),
    ],
)
def test_a_row_that_cannot_be_trained_on_as_it_is_meant_is_refused(read, name, row, message):
    with pytest.raises(BadInputError, match=rf"{name}:\d: {message}"):
        read(row, name=name)
