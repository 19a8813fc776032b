"""Rewrites messages as one template wants them. Templates declare nothing, so sample chats find out what that is."""

import itertools
import json
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from heddle.data.chat.forms import THOUGHT_KEYS, Message, decoded, function_of, nested, thought_in, with_function

MARK = f"m{uuid.uuid4().hex[:12]}"  # No chat holds this word.
QUESTION = {"role": "user", "content": "Why?"}
ANSWER = {"role": "assistant", "content": MARK}
CALL_ID = "call00001"  # Mistral's templates insist on nine characters.
CALL = {"id": CALL_ID, "name": "look", "arguments": {"at": MARK}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [nested(CALL)]}
RESULT = {"role": "tool", "content": "Done.", "name": "look", "tool_call_id": CALL_ID}
PARAMETERS = {"type": "object", "properties": {"at": {"type": "string", "description": "A place."}}, "required": []}
TOOL = {"name": "look", "description": "Looks around.", "parameters": PARAMETERS}

# Renders messages and tools. The text is empty if the template refuses them.
Attempt = Callable[[list[Message], list[Message] | None], str]


def flat(item: Message) -> Message:
    """A call or a tool without OpenAI's nesting."""
    return {key: item[key] for key in item.keys() & {"id"}} | function_of(item)


def unchanged(item: Message) -> Message:
    return item


class Dialect(NamedTuple):
    content_as_parts: bool = False
    arguments_as_text: bool = False
    content_beside_call: str | None = ""  # What a message with a call has for an empty content.
    call_shape: Callable[[Message], Message] = unchanged
    tool_shape: Callable[[Message], Message] = unchanged
    has_developer: bool = False  # Without that role, OpenAI's developer is the system.
    thoughts_in_content: bool = False  # The template knows <think> and </think>, but no `reasoning_content`.
    thoughts_in_key: bool = False  # The template writes those tags itself, even if the content has them.
    cuts_thoughts: bool = False  # Not even the last turn keeps the thought in its content, as with R1.

    def call(self, call: Message) -> Message:
        function = function_of(call)
        arguments = function["arguments"]
        if not self.arguments_as_text:
            arguments = decoded(arguments)
        elif not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return self.call_shape(with_function(call, function | {"arguments": arguments}))

    def with_thought_in_place(self, message: Message) -> Message:
        """Moves a thought from its key into the content, or the other way, if the template reads it only there."""
        content, thought = message["content"], message.get("reasoning_content")
        if thought and self.thoughts_in_content:
            others = {key: value for key, value in message.items() if key != "reasoning_content"}
            return others | {"content": f"<think>\n{thought.strip()}\n</think>\n\n{content}"}
        if not thought and self.thoughts_in_key and (match := thought_in(message)):
            return message | {"reasoning_content": match[1].strip("\n"), "content": content[match.end() :].lstrip("\n")}
        return message

    def message(self, message: Message) -> Message:
        result: dict[str, Any] = dict(self.with_thought_in_place(message))
        if result["role"] == "developer" and not self.has_developer:
            result["role"] = "system"
        if thought := result.get("reasoning_content"):
            result |= dict.fromkeys(THOUGHT_KEYS, thought)
        if "tool_calls" in result:
            result["tool_calls"] = [*map(self.call, result["tool_calls"])]
            result["content"] = result["content"] or self.content_beside_call
        if self.content_as_parts:
            result["content"] = [{"type": "text", "text": result["content"]}]
        return result


def shape_for(is_written: Callable[[Callable[[Message], Message]], bool]) -> Callable[[Message], Message]:
    """Calls and tools keep the shape that the row gives them, unless the template writes only one of the two."""
    shapes = [shape for shape in (nested, flat) if is_written(shape)]
    return shapes[0] if len(shapes) == 1 else unchanged


def dialect_of(source: str, attempt: Attempt) -> Dialect:
    def text(dialect: Dialect, *messages: Message, tools: list[Message] | None = None) -> str:
        return attempt([*map(dialect.message, [QUESTION, *messages])], tools)

    def writes_call(dialect: Dialect) -> bool:
        written = text(dialect, CALLING)
        return MARK in written and repr(CALL["arguments"]) not in written

    as_parts = MARK not in text(Dialect(), ANSWER) and MARK in text(Dialect(content_as_parts=True), ANSWER)
    plain = Dialect(content_as_parts=as_parts)
    candidates = (
        plain._replace(arguments_as_text=as_text, content_beside_call=content, call_shape=shape)
        for shape, content, as_text in itertools.product((nested, flat), ("", None), (False, True))
    )
    calling = next(filter(writes_call, candidates), plain)
    keyed = text(plain, {"role": "assistant", "content": "So.", "reasoning_content": MARK})
    inline = text(plain, {"role": "assistant", "content": f"<think>{MARK}</think>So."})
    return calling._replace(
        call_shape=shape_for(lambda shape: writes_call(calling._replace(call_shape=shape))),
        tool_shape=shape_for(lambda shape: MARK in text(plain, tools=[shape(TOOL | {"name": MARK})])),
        has_developer="'developer'" in source or '"developer"' in source,
        thoughts_in_content="think>" in source and MARK not in keyed,
        thoughts_in_key=MARK in keyed and 0 < keyed.count("</think>") < inline.count("</think>"),
        cuts_thoughts=MARK not in inline,
    )
