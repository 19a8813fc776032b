"""Of a chat, the assistant's turns count, each with its end token, under templates of the well-known styles."""

import json

import pytest
import transformers as hf

from heddle.data import hub
from heddle.data.messages import BadInputError
from tiny_tokenizers import (
    SPECIAL,
    byte_level,
    examples_in,
    json_in,
    prepared,
    rows_in,
    sentencepiece,
    write_json_lines,
    write_model,
)

CHATML_PROMPT = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
CHATML = (
    "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\nBe brief.<|im_end|>\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
) + CHATML_PROMPT
LLAMA = (
    "{{ bos_token }}{% for m in messages %}{{ '<|start|>' + m.role + '<|body|>\n\n' + m.content | trim }}<|eot|>"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|start|>assistant<|body|>\n\n' }}{% endif %}"
)
# It insists that roles alternate, apart from calls and their results, and lists the tools at the last question.
MISTRAL = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{% endfor %}{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}"
    "{% if tools and 'user' not in messages[loop.index:] | map(attribute='role') %}[{{ tools[0].name }}]{% endif %}"
    "[INST] {{ m.content }} [/INST]{% elif m.role == 'tool' %}[RESULT] {{ m.content }} [/RESULT]"
    "{% elif m.tool_calls %}[CALL] {{ m.tool_calls[0].name + eos_token }}"
    "{% else %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}"
)
GEMMA = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<turn>' + m.role | replace('assistant', 'model') + '\n' + m.content | trim + '<end_turn>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<turn>model\n' }}{% endif %}"
)
# Only the last turn keeps its thoughts, and it gets an empty block if it has none.
QWEN = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
    "{% set thought, _, answer = m.content.removeprefix('<think>').rpartition('</think>') %}"
    "{% if loop.last %}{{ '<think>\n' + thought + '\n</think>\n\n' }}{% endif %}{{ answer }}"
    "{% for call in m.tool_calls %}<call>{{ call.name }}</call>{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
) + CHATML_PROMPT
PLAIN = "{% for m in messages %}{{ m.role + ':\n' + m.content + '\n' }}{% endfor %}"


def chat(*contents):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(contents)]


# An answer may repeat a question or a header, and have spaces around it.
TALK = chat("It is", "It is", "What?", " assistant é ")
CALL = [
    *chat("What?"),
    {"role": "assistant", "content": None, "tool_calls": [{"name": "weave"}]},
    {"role": "tool", "content": "warp"},
    {"role": "assistant", "content": "It is"},
]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def prepare(tmp_path):
    def run(template, *rows, make=byte_level):
        model = write_model(tmp_path / "model", make(), chat_template=template)
        return prepared(write_json_lines(tmp_path / "rows.jsonl", rows), model)

    return run


@pytest.mark.parametrize(
    ("template", "make", "end", "expected"),
    [
        (
            CHATML,
            byte_level,
            "<|im_end|>",
            "<|im_start|>system\nBe brief.<|im_end|>\n"
            "<|im_start|>user\nIt is<|im_end|>\n<|im_start|>assistant\n{It is<|im_end|>}\n"
            "<|im_start|>user\nWhat?<|im_end|>\n<|im_start|>assistant\n{ assistant é <|im_end|>}\n",
        ),
        (
            LLAMA,
            byte_level,
            "<|eot|>",
            "<s><|start|>user<|body|>\n\nIt is<|eot|><|start|>assistant<|body|>\n\n{It is<|eot|>}"
            "<|start|>user<|body|>\n\nWhat?<|eot|><|start|>assistant<|body|>\n\n{assistant é<|eot|>}",
        ),
        (
            MISTRAL,
            sentencepiece,
            "</s>",
            "<s>[INST] It is [/INST]{ It is</s>}[INST] What? [/INST]{  assistant é </s>}",
        ),
        (
            GEMMA,
            sentencepiece,
            "<end_turn>",
            "<s><turn>user\nIt is<end_turn>\n<turn>model\n{It is<end_turn>}\n"
            "<turn>user\nWhat?<end_turn>\n<turn>model\n{assistant é<end_turn>}\n",
        ),
        (
            QWEN,
            byte_level,
            "<|im_end|>",
            "<|im_start|>user\nIt is<|im_end|>\n<|im_start|>assistant\n{It is<|im_end|>}\n<|im_start|>user\n"
            "What?<|im_end|>\n<|im_start|>assistant\n{<think>\n\n</think>\n\n assistant é <|im_end|>}\n",
        ),
        (PLAIN, byte_level, "</s>", "user:\nIt is\nassistant:\n{It is\n}user:\nWhat?\nassistant:\n{ assistant é \n}"),
    ],
    ids=["chatml", "llama", "mistral", "gemma", "qwen", "plain"],
)
def test_the_assistants_turns_count_with_their_end_tokens(prepare, template, make, end, expected):
    folder = prepare(template, {"messages": TALK}, make=make)
    assert examples_in(folder) == [expected]
    assert json_in(folder / "ends.json") == sorted({1, SPECIAL.index(end)})


def test_thoughts_count_where_the_template_keeps_them(prepare):
    messages = chat("a", "<think>b</think>c", "d", "<think>e</think>f")
    assert examples_in(prepare(QWEN, {"messages": messages})) == [
        "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n{c<|im_end|>}\n"
        "<|im_start|>user\nd<|im_end|>\n<|im_start|>assistant\n{<think>\ne\n</think>\n\nf<|im_end|>}\n"
    ]


def test_a_call_of_a_tool_counts_and_its_result_does_not(prepare):
    row = {"messages": CALL + chat("a", "b"), "tools": [{"name": "loom"}]}
    assert examples_in(prepare(MISTRAL, row, make=sentencepiece)) == [
        "<s>[INST] What? [/INST]{[CALL] weave</s>}[RESULT] warp [/RESULT]{ It is</s>}[loom][INST] a [/INST]{ b</s>}"
    ]
    assert examples_in(prepare(QWEN, {"messages": CALL[:3]})) == [
        "<|im_start|>user\nWhat?<|im_end|>\n<|im_start|>assistant\n{<call>weave</call><|im_end|>}\n"
        "<|im_start|>tool\nwarp<|im_end|>\n"
    ]


def test_an_answer_may_be_empty_or_quote_an_end_token(prepare):
    assert examples_in(prepare(MISTRAL, {"messages": chat("a", "", "b", "c</s>d", "e")})) == [
        "<s>[INST] a [/INST]{ </s>}[INST] b [/INST]{ c</s>d</s>}[INST] e [/INST]"
    ]


def test_the_assistants_turns_in_a_prompt_do_not_count(prepare):
    assert examples_in(prepare(MISTRAL, {"prompt": TALK[:3], "completion": TALK[1:2]})) == [
        "<s>[INST] It is [/INST] It is</s>[INST] What? [/INST]{ It is</s>}"
    ]


def test_the_template_is_found_in_each_of_its_places(tmp_path):
    rows = write_json_lines(tmp_path / "rows.jsonl", [{"messages": chat("a", "b")}])
    model = write_model(tmp_path / "model", byte_level())
    (model / "chat_template.json").write_text(json.dumps({"chat_template": GEMMA}))
    assert examples_in(prepared(rows, model))[0].endswith("model\n{b<end_turn>}\n")
    write_model(model, byte_level(), chat_template=[{"name": "default", "template": LLAMA}])
    assert examples_in(prepared(rows, model))[0].endswith("{b<|eot|>}")
    (model / "chat_template.jinja").write_text(MISTRAL)
    assert examples_in(prepared(rows, model)) == ["<s>[INST] a [/INST]{ b</s>}"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, ":1: the model has no chat template"),
        (MISTRAL, ":2: the model's chat template refuses this chat: roles must alternate"),
        ("{% if %}", ":1: the model's chat template refuses this chat"),
        ("{{ messages[0].content }}", ":1: cannot tell where the model's chat template puts message 2"),
    ],
)
def test_a_chat_that_cannot_be_spelt_out_names_its_line(prepare, template, message):
    with pytest.raises(BadInputError, match=rf"rows\.jsonl{message}"):
        prepare(template, {"messages": TALK}, {"messages": TALK[1:]})


def test_smollm2_has_the_tokens_of_transformers(tmp_path):
    try:
        model = hub.fetch_files("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json", *hub.SMALL_FILES)
    except SystemExit:
        pytest.skip("SmolLM2 cannot be downloaded")
    messages = chat("What is 12 + 30?", "It is 42.", "And in French?", "Quarante-deux, évidemment.")
    rows = write_json_lines(tmp_path / "rows.jsonl", [{"messages": messages}])
    folder = prepared(rows, config=model / "config.json", tokenizer="pretrained")
    assert rows_in(folder) == [hf.AutoTokenizer.from_pretrained(model).apply_chat_template(messages)["input_ids"]]
    assert examples_in(folder)[0].endswith(
        "30?<|im_end|>\n<|im_start|>assistant\n{It is 42.<|im_end|>}\n<|im_start|>user\nAnd in French?<|im_end|>\n"
        "<|im_start|>assistant\n{Quarante-deux, évidemment.<|im_end|>}\n"
    )
    assert examples_in(folder)[0].count("{") == 2
    assert json_in(folder / "ends.json") == [2]
