"""Brings the forms in which people have chats to the one that chat templates take, which is nearly OpenAI's.

A message then has a `role` in lower case and a `content` that is one text. It may have `reasoning_content`,
`tool_calls`, and a `weight` of 0 if it does not count. Other keys go to the template as they are.
"""

import ast
import contextlib
import json
import re
from typing import Any, NamedTuple

from heddle.data.messages import BadInputError

Message = dict[str, Any]

ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation", "tool_response", "function_response"), "tool"),
}
CALLING_ROLES = ("function_call", "tool_call")  # In ShareGPT's form, such a turn's text is a call as JSON.
ROLE_KEYS = ("role", "from")
CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
WEIGHT_KEYS = ("weight", "train", "training", "loss", "loss_mask", "loss_weight")
MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")
# Some templates take tools, calls or results under these keys of a message.
OTHER_CONTENT_KEYS = ("tools", "functions", "function_calls", "tool_responses")
TEXT_PARTS = (None, "text", "input_text", "output_text")

# A thought may lack its opening tag, which some generation prompts write.
THOUGHT = re.compile(r"(?:\s*<think>|(?!.*<think>))(.*?)</think>", re.DOTALL)


class Chat(NamedTuple):
    place: str
    messages: list[Message]
    tools: list[Any] | None = None
    context: int = 0  # The number of messages in the prompt, in which not even the assistant's turns count.
    variables: dict[str, Any] | None = None  # The template's other variables, such as `enable_thinking`.

    def counts(self, index: int) -> bool:
        """Whether a message counts in the loss."""
        message = self.messages[index]
        return index >= self.context and message["role"] == "assistant" and message.get("weight") != 0


def thought_in(message: Message) -> re.Match[str] | None:
    """The thought that opens an answer's content, with its text as the first group."""
    return THOUGHT.match(message["content"]) if message["role"] == "assistant" else None


def is_blank(message: Message) -> bool:
    """Whether a message has no text, no thought and no call."""
    text = re.sub("</?think>", "", message["content"] + message.get("reasoning_content", ""))
    return not text.strip() and not any(map(message.get, ("tool_calls", *OTHER_CONTENT_KEYS)))


def shown(value: object) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)[:80]


def decoded(value: object) -> Any:
    """The list or object that a text spells, as JSON or as pandas writes it to CSV. Anything else stays as it is."""
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval) if value.lstrip().startswith(("[", "{")) else ():
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def require_json(place: str, name: str, value: object) -> None:
    """Parquet and Python have values that a template cannot write, such as dates."""
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInputError(f"{place}: {name} must hold only JSON's values ({error}); save that one as text") from error


def objects_in(place: str, name: str, value: object) -> list[Message]:
    """A list of objects. The list, or each object, may be spelt as text."""
    items = decoded(value)
    if isinstance(items, list) and all(isinstance(item, dict) for item in map(decoded, items)):
        return [*map(decoded, items)]
    raise BadInputError(f"{place}: '{name}' must be a JSON list of objects, but is {shown(value)}")


def function_of(item: Message) -> Message:
    """The part of a call or a tool that has its name. OpenAI's form nests it."""
    return item["function"] if isinstance(item.get("function"), dict) else item


def with_function(item: Message, function: Message) -> Message:
    return function if function_of(item) is item else item | {"function": function}


def nested(item: Message) -> Message:
    """A call or a tool in OpenAI's form."""
    if function_of(item) is not item:
        return item if "type" in item else {"type": "function"} | item
    function = {key: value for key, value in item.items() if key not in ("id", "type")}
    return {key: item[key] for key in item.keys() & {"id"}} | {"type": "function", "function": function}


def call_of(place: str, call: Message) -> Message:
    function = function_of(call)
    keys = [key for key in ("arguments", "args", "parameters", "input") if function.get(key) is not None]
    arguments: object = next((function[key] for key in keys if function[key]), {})
    if not isinstance(function.get("name"), str) or not isinstance(decoded(arguments), dict):
        raise BadInputError(f"{place}: a call needs a 'name', and 'arguments' that are an object, but is {shown(call)}")
    require_json(place, "a call's arguments", decoded(arguments))
    try:
        json.loads(str(arguments))
    except ValueError:  # Only JSON stays text, for the templates that want it so.
        arguments = decoded(arguments)
    others = {key: value for key, value in function.items() if key not in keys}
    return with_function(call, others | {"arguments": arguments})


def calls_in(place: str, name: str, value: object) -> list[Message]:
    """One call, or a list of them."""
    return objects_in(place, name, [value] if isinstance(decoded(value), dict) else value)


def text_of_part(part: object) -> object:
    if isinstance(part, dict) and part.get("type") in TEXT_PARTS:
        return next((part[key] for key in CONTENT_KEYS if part.get(key) is not None), None)
    return part


def text_of(content: object, role: object) -> object:
    """Joins a content's parts if all are text. A tool's result may be any value, and becomes JSON."""
    items = content if isinstance(content, list) else []
    is_result = role == "tool" and content is not None and not isinstance(content, str)
    if is_result and not any(isinstance(item, dict) and item.get("type") == "text" for item in items):
        return json.dumps(content, default=str, ensure_ascii=False)
    texts = [text for text in map(text_of_part, items) if isinstance(text, str)]
    return "".join(texts) if isinstance(content, list) and len(texts) == len(items) else content


def message_of(place: str, fields: Message) -> Message:
    others = {str(key).casefold(): value for key, value in fields.items() if value is not None}

    def take(keys: tuple[str, ...]) -> Any:
        """Removes the keys, which are names for one thing, and gives the first value that is not empty."""
        values = [others.pop(key) for key in keys if key in others]
        return next(filter(None, values), values[0] if values else None)

    role = take(ROLE_KEYS)
    if isinstance(role, str):
        role = ROLES.get(role.strip().casefold(), role.strip().casefold())
    content, thought, weight = text_of(take(CONTENT_KEYS), role), take(THOUGHT_KEYS), take(WEIGHT_KEYS)
    calls = calls_in(place, "tool_calls", take(("tool_calls", "toolcalls", "tool_call")) or [])
    calls += map(nested, calls_in(place, "function_call", take(("function_call",)) or []))
    if role in CALLING_ROLES:
        role, content, calls = "assistant", "", [*calls, *map(nested, calls_in(place, role, content))]
    if content is None and (calls or thought):
        content = ""

    if not isinstance(role, str) or not isinstance(content, str) or take(MEDIA_KEYS):
        raise BadInputError(f"{place}: a message needs a 'role' and a 'content' of text, but one is {shown(fields)}")
    if not isinstance(thought or "", str):
        raise BadInputError(f"{place}: a message's 'reasoning_content' must be a text, but one is {shown(thought)}")
    if weight not in (None, 0, 1):
        raise BadInputError(f"{place}: a message's 'weight' must be 0 or 1, but one is {shown(weight)}")
    extras = {"reasoning_content": thought, "tool_calls": [call_of(place, call) for call in calls]}
    message = {"role": role, "content": content} | {key: value for key, value in extras.items() if value} | others
    return message | {"weight": 0} if weight == 0 and role == "assistant" else message
