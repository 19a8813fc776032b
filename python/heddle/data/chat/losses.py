"""Finds what a template leaves out of a chat.

A short text may occur in the result by chance, and a template may trim or quote a text. So a copy of the chat has each
text between two numbered marks. A text has arrived if its marks have, with all of its words between them.
"""

import json
import re
import uuid
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from heddle.data.chat.forms import (
    OTHER_CONTENT_KEYS,
    Chat,
    Message,
    decoded,
    function_of,
    shown,
    thought_in,
    with_function,
)
from heddle.data.messages import BadInputError

PREFIX = f"p{uuid.uuid4().hex[:12]}"  # The start of each mark, which no chat holds.
NUMBERED_MARK = re.compile(rf"{PREFIX}n(\d+)x", re.IGNORECASE)
WORD = re.compile(r"\w+")

THOUGHT_NAME = "the thought"
ENABLE_THINKING = 'give the row "chat_template_kwargs": {"enable_thinking": true}'


class Piece(NamedTuple):
    name: str  # Where the text is in its row.
    text: str


class MarkedChat:
    def __init__(self, chat: Chat) -> None:
        self.pieces: list[Piece] = []
        tools = chat.tools and [*map(self.tool, chat.tools)]
        variables = dict(chat.variables or {})
        if "documents" in variables:
            variables["documents"] = self.value("the documents", variables["documents"])

        # The pieces of message i are those from starts[i] to starts[i + 1]. The tools go with the first message.
        self.starts, messages = [0], []
        for index, message in enumerate(chat.messages):
            messages.append(self.message(f"message {index + 1} ({message['role']})", message, chat.counts(index)))
            self.starts.append(len(self.pieces))
        self.chat = chat._replace(messages=messages, tools=tools, variables=variables)

    def text(self, name: str, text: str) -> str:
        if not (core := text.strip()):
            return text
        mark = f"{PREFIX}n{len(self.pieces)}x"
        self.pieces.append(Piece(name, core))
        return text.replace(core, mark + core + mark, 1)

    def value(self, name: str, value: object) -> Any:
        if isinstance(value, dict):
            return {key: self.value(name, item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(name, item) for item in value]
        return self.text(name, str(value))

    def tool(self, tool: Message) -> Message:
        """Templates rewrite a schema in their own notation, so of the parameters only the names are marked."""
        function = function_of(tool)
        marked = {key: self.value("the tools", function[key]) for key in ("name", "description") if function.get(key)}
        schema = function.get("parameters")
        if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
            properties = {self.text("the tools", str(key)): value for key, value in schema["properties"].items()}
            marked["parameters"] = schema | {"properties": properties}
        return with_function(tool, function | marked)

    def call(self, name: str, call: Message) -> Message:
        function = function_of(call)
        marked = {
            "name": self.text(name, function["name"]),
            "arguments": self.value(name, decoded(function["arguments"])),
        }
        return with_function(call, function | marked)

    def message(self, name: str, message: Message, counts: bool) -> Message:
        def thought(text: str) -> str:
            """A template may cut the thought of a turn that does not count, as it does at generation."""
            return self.text(f"{THOUGHT_NAME} of {name}", text) if counts else text

        content, start = message["content"], ""
        if match := thought_in(message):
            start, content = f"{content[: match.start(1)]}{thought(match[1])}</think>", content[match.end() :]
        marked = message | {"content": start + self.text(name, content)}
        if "reasoning_content" in message:
            marked["reasoning_content"] = thought(message["reasoning_content"])
        if "tool_calls" in message:
            marked["tool_calls"] = [self.call(f"a call of {name}", call) for call in message["tool_calls"]]
        # A result's name repeats that of its call, but any other name tells the speakers apart.
        is_speaker = message["role"] != "tool" and str(message.get("name")).casefold() != message["role"]
        for key in (*OTHER_CONTENT_KEYS, "name") if is_speaker else OTHER_CONTENT_KEYS:
            if message.get(key):
                marked[key] = self.value(f"the '{key}' of {name}", message[key])
        return marked

    def require(self, first: int, last: int, text: str, source: str) -> None:
        """Throws unless a text holds all of the messages from `first` to `last`. `source` is the template's."""
        marks = defaultdict(list)
        for match in NUMBERED_MARK.finditer(text):
            marks[int(match[1])].append(match.span())
        for number in range(self.starts[first], self.starts[last + 1]):
            piece, spans = self.pieces[number], marks[number]
            if len(spans) < 2 or any(lost_words(piece.text, text[spans[0][1] : spans[1][0]], source)):
                fault = f"the model's chat template leaves out all or part of {piece.name}, {shown(piece.text)}"
                can_think = piece.name.startswith(THOUGHT_NAME) and "enable_thinking" in source
                remedy = ENABLE_THINKING if can_think else "give the model a template that writes it"
                raise BadInputError(f"{self.chat.place}: {fault}; remove that from the row, or {remedy}")


def lost_words(text: str, written: str, source: str) -> Iterable[str]:
    """A word that the template itself has may be an order to it, as SmolLM3's /no_think is."""
    if text == written:
        return
    written, position = written.casefold(), 0
    for word in WORD.findall(text):
        for form in (word.casefold(), json.dumps(word)[1:-1].casefold()):
            if (found := written.find(form, position)) >= 0:
                position = found + len(form)
                break
        else:
            if f"/{word}" not in source:
                yield word
