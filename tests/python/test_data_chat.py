"""Of a chat, the assistant's turns count, each with its end token, under templates of the well-known styles."""

import json
import re

import pytest
import transformers as hf

from heddle.data.chat import template as chat_template
from heddle.data.messages import BadInputError
from tiny_tokenizers import (
    SPECIAL,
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

CHATML_PROMPT = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
CHATML = (
    "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\nBe brief.<|im_end|>\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
) + CHATML_PROMPT
LLAMA = (
    "{{ bos_token }}{% for m in messages %}{{ '<|start|>' + m.role + '<|body|>\n\n' + m.content | trim }}<|eot|>"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|start|>assistant<|body|>\n\n' }}{% endif %}"
)
# Mistral insists that roles alternate, apart from calls and their results, and lists the tools at the last question.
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
THINKING_PROMPT = CHATML_PROMPT.replace("assistant\n", "assistant\n<think>\n")
# R1 cuts every thought, and its generation prompt opens one.
R1 = (
    "<s>{% for m in messages %}{% if m.role == 'user' %}<|start|>{{ m.content }}"
    "{% else %}<|body|>{{ m.content.split('</think>')[-1] }}</s>{% endif %}{% endfor %}"
    "{{ '<|body|><think>\n' if add_generation_prompt }}"
)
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
    ],
    ids=["chatml", "llama", "mistral", "gemma", "qwen"],
)
def test_the_assistants_turns_count_with_their_end_tokens(prepare, template, make, end, expected):
    folder = prepare(template, {"messages": TALK}, make=make)
    assert examples_in(folder) == [expected]
    assert json_in(folder / "ends.json") == sorted({1, SPECIAL.index(end)})


@pytest.mark.parametrize(("closing", "left"), [("\n", "\n"), ("<|stop|>\n", "")])
def test_the_end_token_ends_an_answer_where_the_template_ends_it_with_plain_text(prepare, closing, left):
    folder = prepare(PLAIN.replace("'\n'", f"'{closing}'"), {"messages": chat(*"abcd")})
    asked = f"user:\na{closing}assistant:\n"
    assert examples_in(folder) == [
        f"{asked}{{b{left}</s>}}",
        f"{asked}b{closing}user:\nc{closing}assistant:\n{{d{left}</s>}}",
    ]
    assert json_in(folder / "ends.json") == [1]


def test_a_chat_is_refused_if_no_token_can_end_an_answer(tmp_path):
    model = write_model(tmp_path / "model", byte_level(), chat_template=PLAIN, eos_token=None)
    with pytest.raises(BadInputError, match=r":1: .* generation could not stop; name an eos_token"):
        prepared(write_json_lines(tmp_path / "rows.jsonl", [{"messages": TALK}]), model)


def test_a_thought_that_later_turns_lose_is_trained_on_in_an_example_of_its_own(prepare):
    folder = prepare(QWEN, {"messages": chat("a", "<think>b</think>c", "d", "<think>e</think>f")})
    assert examples_in(folder) == [
        "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n{<think>\nb\n</think>\n\nc<|im_end|>}",
        "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nc<|im_end|>\n"
        "<|im_start|>user\nd<|im_end|>\n<|im_start|>assistant\n{<think>\ne\n</think>\n\nf<|im_end|>}\n",
    ]
    first, second = integers(folder / "hashes.bin")
    assert first == second


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"content": "<think>R</think>A"}, "R</think>A"),
        ({"content": "<think>\nR</think>A"}, "R</think>A"),
        ({"content": "R</think>A"}, "R</think>A"),
        ({"content": "A", "reasoning_content": "R"}, "R\n</think>\n\nA"),
        ({"content": "A"}, "\n</think>\n\nA"),
    ],
)
def test_a_thought_that_the_template_always_cuts_goes_on_from_the_generation_prompt(prepare, keys, expected):
    folder = prepare(R1, {"messages": [*chat("a"), {"role": "assistant"} | keys]})
    assert examples_in(folder) == ["<s><|start|>a<|body|><think>\n{" + expected + "</s>}"]


def test_a_call_and_an_answer_are_read_where_the_generation_prompt_opens_a_thought(prepare):
    asked = "<|im_start|>user\nWhat?<|im_end|>\n<|im_start|>assistant\n"
    assert examples_in(prepare(QWEN.replace(CHATML_PROMPT, THINKING_PROMPT), {"messages": CALL})) == [
        asked + "<think>\n{\n</think>\n\n<call>weave</call><|im_end|>}",
        asked + "<call>weave</call><|im_end|>\n<|im_start|>tool\nwarp<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n{\n</think>\n\nIt is<|im_end|>}\n",
    ]


def test_an_answer_closes_a_thought_that_the_generation_prompt_opens_with_other_tags(prepare):
    template = (
        "{% for m in messages %}<s>{{ '(' + m.thinking + ')' if m.thinking and loop.last }}{{ m.content }}</s>"
        "{% endfor %}{{ '<s>(' if add_generation_prompt }}"
    )
    assert examples_in(prepare(template, {"messages": chat("a", "b")})) == ["<s>a</s><s>({)b</s>}"]


def test_a_thought_whose_tags_the_template_rewrites_is_trained_on_once(prepare):
    template = CHATML.replace("m.content", "m.content.replace('<think>', '(').replace('</think>', ')')")
    (example,) = examples_in(prepare(template, {"messages": chat("a", "<think>b</think>c")}))
    assert example.endswith("assistant\n{(b)c<|im_end|>}\n")


def test_a_generation_prompt_that_closes_the_thought_refuses_one_unless_the_row_enables_it(prepare):
    template = QWEN + "{% if add_generation_prompt and not enable_thinking %}{{ '<think>\n\n</think>\n\n' }}{% endif %}"
    row = {"messages": chat("a", "<think>b</think>c")}
    with pytest.raises(BadInputError, match=r":1: .* rules out the thought of message 2; .*enable_thinking"):
        prepare(template, row)
    (example,) = examples_in(prepare(template, row | {"chat_template_kwargs": {"enable_thinking": True}}))
    assert example.endswith("assistant\n{<think>\nb\n</think>\n\nc<|im_end|>}\n")


def test_a_system_text_that_only_the_last_question_gets_precedes_each_answer(prepare):
    template = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
        "[{{ messages[0].content + ': ' if loop.last }}{{ m.content }}]"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    folder = prepare(template, {"messages": chat("a", "b", "c", "d"), "system": "S"})
    assert examples_in(folder) == ["[S: a]{ b</s>}", "[a] b</s>[S: c]{ d</s>}"]


def test_an_answer_shares_no_token_with_its_generation_prompt(prepare):
    template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }}</s>{% endfor %}{{ 'assistant ' if add_generation_prompt }}"
    )
    folder, tokenizer = prepare(template, {"messages": chat("a", "is", "b", "the")}), byte_level()
    assert examples_in(folder) == [
        "user a</s>assistant {is</s>}",
        "user a</s>assistant is</s>user b</s>assistant {the</s>}",
    ]
    prompt = tokenizer.encode("user a</s>assistant is</s>user b</s>assistant ").ids
    assert rows_in(folder)[1] == prompt + tokenizer.encode("the</s>").ids


def test_a_call_of_a_tool_counts_and_its_result_does_not(prepare):
    row = {"messages": CALL + chat("a", "b"), "tools": [{"name": "loom"}]}
    assert examples_in(prepare(MISTRAL, row, make=sentencepiece)) == [
        "<s>[loom][INST] What? [/INST]{[CALL] weave</s>}[RESULT] warp [/RESULT]{ It is</s>}",
        "<s>[INST] What? [/INST][CALL] weave</s>[RESULT] warp [/RESULT] It is</s>[loom][INST] a [/INST]{ b</s>}",
    ]
    assert examples_in(prepare(QWEN, {"messages": CALL[:3]})) == [
        "<|im_start|>user\nWhat?<|im_end|>\n<|im_start|>assistant\n{<call>weave</call><|im_end|>}\n"
        "<|im_start|>tool\nwarp<|im_end|>\n"
    ]


def test_an_answer_may_quote_an_end_token_and_one_that_does_not_count_may_be_empty(prepare):
    messages = chat("a", "", "b", "c</s>d", "e")
    messages[1]["weight"] = 0
    assert examples_in(prepare(MISTRAL, {"messages": messages})) == [
        "<s>[INST] a [/INST] </s>[INST] b [/INST]{ c</s>d</s>}[INST] e [/INST]"
    ]


def test_the_assistants_turns_in_a_prompt_do_not_count(prepare):
    assert examples_in(prepare(MISTRAL, {"prompt": TALK[:3], "completion": TALK[1:2]})) == [
        "<s>[INST] It is [/INST] It is</s>[INST] What? [/INST]{ It is</s>}"
    ]


def calling_template(call, condition="true"):
    calls = f"{{% for call in m.tool_calls if {condition} %}}{{{{ {call} }}}}<|eot|>{{% endfor %}}"
    return f"{{% for m in messages %}}<s>{calls}{{{{ m.content + '</s>' if m.content }}}}{{% endfor %}}"


@pytest.mark.parametrize("arguments", ['{"x": 1, "é": null}', {"x": 1, "é": None}, "{'x': 1, 'é': None}"])
@pytest.mark.parametrize(
    "template",
    [
        calling_template("call.function.name + call.function.arguments | tojson"),
        calling_template("call.function.name + call.function.arguments"),
        calling_template("call.name ~ call.arguments"),
        calling_template("call.function.name + call.function.arguments", "m.content is none"),
    ],
    ids=["tojson", "text", "printed", "null"],
)
def test_a_calls_arguments_are_json_once(prepare, template, arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    folder = prepare(template, {"messages": [*chat("a"), {"role": "assistant", "content": None, "tool_calls": [call]}]})
    assert examples_in(folder) == ['<s>a</s><s>{f{"x": 1, "é": null}<|eot|>}']
    assert json_in(folder / "ends.json") == [1, 6]


def with_call(**function):
    return {"messages": [*chat("a"), {"role": "assistant", "content": "b", "tool_calls": [{"name": "a"} | function]}]}


@pytest.mark.parametrize(
    ("template", "row", "lost"),
    [
        (CHATML, {"messages": CALL}, "a call of message 2"),
        (CHATML, {"messages": TALK, "tools": [{"name": "It"}]}, "the tools"),
        (MISTRAL, {"messages": TALK, "tools": [{"name": "a", "parameters": {"properties": {"a": {}}}}]}, "the tools"),
        (CHATML, {"messages": TALK, "documents": [{"text": "It"}]}, "the documents"),
        (CHATML, {"messages": [TALK[0], TALK[1] | {"reasoning": "It"}]}, "the thought of message 2"),
        (CHATML, {"messages": [TALK[0] | {"name": "It"}, TALK[1]]}, "the 'name' of message 1"),
        (QWEN, with_call(arguments={"b": 1}), "a call of message 2"),
        (R1, {"messages": chat("a", "<think>b</think>c</think>d")}, "message 2"),
        (R1, {"messages": chat("a", "b <think>c</think> d")}, "message 2"),
        (
            LLAMA.replace("in messages", "in messages if m.role != 'system'"),
            {"messages": TALK, "system": "It"},
            "message 1",
        ),
        (LLAMA.replace("| trim", "| replace('silk', '')"), {"messages": chat("a silk b", "silk")}, "message 1"),
        (LLAMA.replace("| trim", "[:50]"), {"messages": chat("a", "warp " * 20)}, "message 2"),
    ],
)
def test_a_chat_of_which_the_template_loses_anything_is_refused(prepare, template, row, lost):
    with pytest.raises(BadInputError, match=rf"rows\.jsonl:1: .* leaves out all or part of {lost}"):
        prepare(template, row)


def test_a_token_that_an_answer_happens_to_end_with_does_not_stop_generation(prepare):
    assert json_in(prepare(PLAIN, {"messages": chat("a", "b<turn>")}) / "ends.json") == [1]


def test_a_template_may_quote_a_text(prepare):
    template = LLAMA.replace("| trim", "| tojson(ensure_ascii=true)")
    (example,) = examples_in(prepare(template, {"messages": chat('Café\n"É"', "b")}))
    assert r'''"Caf\u00e9\n\"\u00c9\""''' in example


def test_a_role_is_one_that_heddle_or_the_template_knows(prepare):
    row = {"messages": [*chat("a"), {"role": "narrator", "content": "b"}, TALK[1]]}
    with pytest.raises(BadInputError, match=r":1: the role 'narrator' is unknown"):
        prepare(CHATML, row)
    assert "narrator\nb" in examples_in(prepare(CHATML + "{% if role == 'narrator' %}{% endif %}", row))[0]


def test_rows_with_tools_take_the_template_for_them(tmp_path):
    model = write_model(tmp_path / "model", byte_level())
    (model / "chat_template.jinja").write_text(GEMMA)
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text(
        "{% for t in tools %}{{ t.name }}{% endfor %}" + LLAMA
    )
    rows = [{"messages": chat("a", "b")} | tools for tools in ({}, {"tools": [{"name": "loom"}]})]
    folder = prepared(write_json_lines(tmp_path / "rows.jsonl", rows), model)
    assert examples_in(folder) == [
        "<s><turn>user\na<end_turn>\n<turn>model\n{b<end_turn>}\n",
        "loom<s><|start|>user<|body|>\n\na<|eot|><|start|>assistant<|body|>\n\n{b<|eot|>}",
    ]
    assert json_in(folder / "ends.json") == [1, 6, 8]


@pytest.mark.parametrize("template", [CHATML, MISTRAL, QWEN], ids=["chatml", "mistral", "qwen"])
def test_a_long_chat_costs_the_template_a_few_passes(prepare, monkeypatch, template):
    sizes, run = [], chat_template.ChatTemplate.run

    def counting(self, chat, messages, asks):
        sizes.append(len(messages))
        return run(self, chat, messages, asks)

    monkeypatch.setattr(chat_template.ChatTemplate, "run", counting)
    (example,) = examples_in(prepare(template, {"messages": chat(*map(str, range(1000)))}))
    assert re.findall(r"\{[^{}\d]*(\d+)<[^{}]*\}", example) == [str(number) for number in range(1, 1000, 2)]
    assert sum(sizes) < 10 * 1000


def test_a_long_chat_whose_answers_cannot_share_an_example_has_a_limit(prepare):
    assert len(examples_in(prepare(R1, {"messages": chat(*"ab" * 20)}))) == 20
    with pytest.raises(BadInputError, match=r":1: this chat has 251 answers, but the limit is 250"):
        prepare(R1, {"messages": chat(*"ab" * 251)})


def test_a_template_that_never_ends_is_refused(prepare, monkeypatch):
    monkeypatch.setattr(chat_template, "SECONDS_PER_TEXT", 0.2)
    with pytest.raises(BadInputError, match=r":1: the model's chat template has not ended after"):
        prepare("{% for i in range(99999) %}" * 3 + "{% endfor %}" * 3, {"messages": TALK})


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
    model = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct", with_weights=False)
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
