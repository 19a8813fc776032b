"""Turns a table's row into what a language model learns from: a text, a prompt with its completion, or a chat."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from heddle.data.formats import TEXT_COLUMN
from heddle.data.messages import BadInputError, Warnings
from heddle.data.readers.tables import Columns, Record

Message = dict[str, Any]


class Text(NamedTuple):
    chunks: Iterable[str]  # They may have any length.


class Completion(NamedTuple):
    prompt: str
    completion: str


class Chat(NamedTuple):
    place: str
    messages: list[Message]
    tools: list[Any] | None = None
    context: int = 0  # This many messages are a prompt, in which not even the assistant's turns count.


Row = Text | Completion | Chat


def columns_for(text_column: str) -> Columns:
    if text_column != TEXT_COLUMN:
        return Columns([[text_column]], keeps_spaces=True)
    return Columns([["messages"], ["prompt", "completion"], [TEXT_COLUMN]], optional=["tools"], keeps_spaces=True)


def list_in(cell: object) -> list[Any] | None:
    """A cell's list of objects, which a format without nested values holds as JSON."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    return cell if isinstance(cell, list) and all(isinstance(item, dict) for item in cell) else None


def shown(value: object) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)[:80]


def message_of(place: str, fields: Message) -> Message:
    """Templates expect the content as one text, and no key where Parquet has a null."""
    message = {key: value for key, value in fields.items() if value is not None}
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(message.get("role"), str) or not isinstance(content, str):
        raise BadInputError(f"{place}: a message needs a 'role' and a 'content' of text, but one is {shown(fields)}")
    return message | {"content": content}


def list_of(record: Record, column: str) -> list[Any]:
    if (items := list_in(record.cells[column])) is None:
        fault = f"'{column}' must be a JSON list of objects, but is {shown(record.cells[column])}"
        raise BadInputError(f"{record.place}: {fault}")
    return items


def chat_of(record: Record, column: str, prompt: list[Message]) -> Chat:
    messages = [message_of(record.place, message) for message in prompt + list_of(record, column)]
    if not any(message["role"] == "assistant" for message in messages[len(prompt) :]):
        raise BadInputError(f"{record.place}: '{column}' has no turn with the role 'assistant', so nothing would count")
    tools = list_of(record, "tools") if record.cells.get("tools") else None
    return Chat(record.place, messages, tools or None, len(prompt))


def completion_of(record: Record) -> Completion | Chat | None:
    prompt, completion = record.cells["prompt"], record.cells["completion"]
    if isinstance(prompt, list) or all("role" in (list_in(cell) or [{}])[0] for cell in (prompt, completion)):
        return chat_of(record, "completion", list_of(record, "prompt"))
    row = Completion(record.text("prompt"), record.text("completion"))
    if row.prompt.strip() and completion is None:
        raise BadInputError(f"{record.place}: this row has no 'completion'")
    return row if "".join(row).strip() else None


def row_of(record: Record) -> Row | None:
    """It is None for a blank row."""
    columns = [*record.cells]
    if columns[:2] == ["prompt", "completion"]:
        return completion_of(record)
    if columns[0] == "messages":
        return chat_of(record, "messages", [])
    text = record.text(columns[0])
    return Text([text.replace("\r\n", "\n").replace("\r", "\n")]) if text.strip() else None


def rows_of(items: Iterable[Record | Iterator[str]]) -> Iterator[Row]:
    """Takes the rows of tables, and the chunks of plain files."""
    unanswered, blank = Warnings(), Warnings()
    for item in items:
        if not isinstance(item, Record):
            yield Text(item)
        elif row := row_of(item):
            if isinstance(row, Completion) and not row.completion.strip():
                unanswered.add(f"{item.place}: warning: the completion is blank, so the model learns to answer nothing")
            yield row
        else:
            blank.add(f"{item.place}: warning: this row has no '{next(iter(item.cells))}', so it is passed over")
    unanswered.report()
    blank.report()
