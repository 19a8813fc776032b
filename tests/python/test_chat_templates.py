"""Under each real template of the trl wheel, a chat is trained on whole and as it is generated, or it is refused.

The judge runs the template through transformers. Each text of a chat is a word of its own, so a search finds it.
HEDDLE_ALL_TEMPLATES=1 takes all the templates, in place of a few.
"""

import importlib.util
import itertools
import json
import os
import re
from pathlib import Path

import pytest
import transformers as hf
from transformers.utils.chat_template_utils import render_jinja_template

from heddle.data.chat.forms import Chat
from heddle.data.examples import ExampleWriter
from heddle.data.messages import BadInputError
from heddle.data.readers.tables import Record
from heddle.data.rows import row_of
from heddle.data.tokenizer import pretrained_tokenizer
from heddle.data.vocabulary import TokenizerVocabulary
from tiny_tokenizers import byte_level, rows_in, write_model

TRL = importlib.util.find_spec("trl")
ALL = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
QUICK = "deepseek_r1_distill deepseekv3 gemma3 gemma4_v10 glm4moe gptoss llama3_1 mistral_7b_v0_3 olmo3_think"
QUICK += " phi3 qwen2_5 qwen3 qwen3_5_nothink qwen3_5_think smollm2 smollm3 smolvlm"
TEMPLATES = [file for file in ALL if os.environ.get("HEDDLE_ALL_TEMPLATES") or file.stem in QUICK.split()]
SPECIAL_TOKEN = re.compile(r"<[|\uff5c][^<>\s]+>|<[^<>\s]+\|>|<(?:start|end)_of_\w+>|</assistant>|\[/?[A-Z_]{4,}\]")
WORD = re.compile(r"[QA]x\d+x")  # The words that count start with A.


def user(number):
    return {"role": "user", "content": f"Qx{number}x"}


def answer(number, **keys):
    return {"role": "assistant", "content": f"Ax{number}x"} | keys


def calls(*numbers, content=None, **keys):
    functions = [{"name": "weave", "arguments": json.dumps({"thread": f"Ax{n}x"})} for n in numbers]
    made = [{"id": f"call0000{n}", "type": "function", "function": f} for n, f in zip(numbers, functions, strict=True)]
    return {"role": "assistant", "content": content, "tool_calls": made} | keys


def result(number):
    return {"role": "tool", "name": "weave", "tool_call_id": f"call0000{number}", "content": f"Qx5{number}x"}


SYSTEM = {"role": "system", "content": "Qx90x"}
PARAMETERS = {"type": "object", "properties": {"thread": {"type": "string", "description": "Its name."}}}
TOOLS = [{"type": "function", "function": {"name": "weave", "description": "Qx91x", "parameters": PARAMETERS}}]
INLINE = [answer(n, content=f"<think>\nAx3{n}x\n</think>\n\nAx{n}x") for n in range(2)]
KEYED = [answer(n, reasoning_content=f"Ax3{n}x") for n in range(2)]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
ROWS = {
    "one turn": {"messages": [user(0), answer(0)]},
    "three turns": {"messages": [user(0), answer(0), user(1), answer(1), user(2), answer(2)]},
    "many turns": {"messages": [message for n in range(18) for message in (user(n), answer(n))]},
    "a system": {"messages": [SYSTEM, user(0), answer(0), user(1), answer(1)]},
    "a late system": {"messages": [user(0), answer(0), SYSTEM, user(1), answer(1)]},
    "a greeting": {"messages": [answer(0), user(1), answer(1)]},
    "inline thoughts": {"messages": [user(0), INLINE[0], user(1), INLINE[1]]},
    "keyed thoughts": {"messages": [SYSTEM, user(0), KEYED[0], user(1), KEYED[1]]},
    "enabled thoughts": {"messages": [user(0), KEYED[0], user(1), KEYED[1]]} | THINKING,
    "a call": {"messages": [user(0), calls(1), result(1), answer(2)]},
    "tools": {"messages": [SYSTEM, user(0), calls(1), result(1), answer(2), user(3), answer(3)], "tools": TOOLS},
    "two calls": {"messages": [user(0), calls(1, 2, content="Ax4x"), result(1), result(2), answer(3)], "tools": TOOLS},
    "a thought and a call": {
        "messages": [user(0), calls(2, reasoning_content="Ax4x"), result(2), KEYED[1]],
        "tools": TOOLS,
    }
    | THINKING,
}


def spellings(messages, has_think_tags):
    """The ways in which a user might hand messages to a template."""

    def spelt(message, parses, fills, splits, moves):
        message = json.loads(json.dumps(message))
        for call in message.get("tool_calls", []) if parses else []:
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        if fills:
            message["content"] = message["content"] or ""
        if moves and (inline := re.match(r"<think>\n(.*)\n</think>\n\n(.*)", message["content"] or "")):
            message["reasoning_content"], message["content"] = inline.groups()
        elif moves and (thought := message.pop("reasoning_content", None)):
            message["content"] = f"<think>\n{thought}\n</think>\n\n{message['content'] or ''}"
        return message | {"content": [{"type": "text", "text": message["content"]}]} if splits else message

    ways = itertools.product([True, False], [True, False], [False, True], {False, has_think_tags})
    return [*{json.dumps(each): each for each in ([spelt(m, *way) for m in messages] for way in ways)}.values()]


def texts(tokenizer, row, count, asks):
    """What the template makes of the first messages, in each spelling that it takes."""
    keys = {"tools": row.get("tools"), "add_generation_prompt": asks} | row.get("chat_template_kwargs", {})
    keys |= tokenizer.special_tokens_map
    for messages in spellings(row["messages"][:count], "think>" in tokenizer.chat_template):
        try:
            (text,), _ = render_jinja_template([messages], chat_template=tokenizer.chat_template, **keys)
        except Exception:
            continue
        if "{'type': 'text'" not in text:
            yield text


def words_of(value):
    return set(WORD.findall(json.dumps(value)))


def is_expressible(tokenizer, row):
    """Whether the template writes each turn after its own generation prompt, and loses nothing that is new to it."""
    start = 0
    for index, message in enumerate(row["messages"]):
        if message["role"] == "assistant":
            asked = words_of([row["messages"][start:index], row.get("tools")])
            prompts = [text for text in texts(tokenizer, row, index, True) if asked <= words_of(text)]
            wholes = [text for text in texts(tokenizer, row, index + 1, False) if words_of(message) <= words_of(text)]
            if not any(map(str.startswith, *zip(*itertools.product(wholes, prompts), ("", "-"), strict=True))):
                return False
            start = index + 1
    return True


def answers_in(folder):
    """The tokens before each run of tokens that count, and that run."""
    for ids, marks in zip(rows_in(folder), rows_in(folder, (folder / "counted.bin").read_bytes()), strict=True):
        for run in re.finditer(b"\1+", marks):
            yield ids[: run.start()], ids[run.start() : run.end()]


def check(tokenizer, row, folder, ends):
    turns = [index for index, message in enumerate(row["messages"]) if message["role"] == "assistant"]
    answers, seen = [*answers_in(folder)], set()
    assert len(answers) == len(turns)
    for index, (before, counted) in zip(turns, answers, strict=True):
        written = tokenizer.decode(counted)
        assert sorted(WORD.findall(written)) == sorted(words_of(row["messages"][index])), written
        assert '{\\"thread' not in written and "{'thread" not in written
        assert counted[-1] in ends or "tool_calls" in row["messages"][index], written
        prompts = [tokenizer.encode(text, add_special_tokens=False) for text in texts(tokenizer, row, index, True)]
        assert before in prompts or index == 0, tokenizer.decode(before)
        seen |= words_of(tokenizer.decode(before + counted))
    assert seen == words_of(row)


@pytest.mark.skipif(not TRL, reason="trl is not installed")
@pytest.mark.parametrize("file", TEMPLATES, ids=lambda file: file.stem)
def test_a_chat_is_trained_on_as_it_is_generated_or_refused(tmp_path, file):
    source, tokens = file.read_text("utf-8"), byte_level()
    tokens.add_special_tokens(sorted(set(SPECIAL_TOKEN.findall(source))))
    model = write_model(tmp_path / "model", tokens, chat_template=source)
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(model)
    writer = ExampleWriter(TokenizerVocabulary(pretrained_tokenizer(model), model), model)
    for name, row in ROWS.items():
        chat = row_of(Record(name, row))
        assert isinstance(chat, Chat)
        try:
            writer.write([chat], tmp_path)
        except BadInputError as error:
            assert not is_expressible(tokenizer, row), error
            assert name not in ("one turn", "three turns", "many turns"), error
        else:
            check(tokenizer, row, tmp_path, writer.turn_ends())
