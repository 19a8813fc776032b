"""Turns a table's row into what a language model learns from: a text, a prompt with its completion, or a chat."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from heddle.data.chat.forms import (
    CALLING_ROLES,
    MEDIA_KEYS,
    ROLES,
    Message,
    decoded,
    is_blank,
    message_of,
    nested,
    objects_in,
    require_json,
    shown,
)
from heddle.data.chat.forms import Chat as Chat
from heddle.data.formats import TEXT_COLUMN
from heddle.data.messages import BadInputError, Warnings
from heddle.data.readers.tables import Columns, Record

BLANK_LINE = "\n\n"

# A table's shape is the first of these whose columns it has.
SHAPES = (
    ("messages",),
    ("prompt", "completion"),
    (TEXT_COLUMN,),
    ("conversations",),
    ("conversation",),
    *(("instruction", answer) for answer in ("output", "response")),
    *((question, answer) for question in ("prompt", "question") for answer in ("answer", "response")),
    ("input", "output"),
)
SYSTEM_COLUMNS = ("system", "system_prompt")
CONTEXT_COLUMNS = ("input", "context", "passage", "choices", "options")
PROMPT_COLUMNS = ("instruction", "prompt", "question", *CONTEXT_COLUMNS)
CHAT_COLUMNS = ("history", "tools", "functions", "documents", "chat_template_kwargs")
RIVAL_COLUMNS = ("conversations", "conversation", "instruction", "prompt", "question")  # `text` outranks their shapes.
VERDICT_COLUMNS = ("label", "kto_tag", "weight")  # Preference data marks a bad answer with false or 0.
OPTIONAL_COLUMNS = (*SYSTEM_COLUMNS, *PROMPT_COLUMNS, *CHAT_COLUMNS, *RIVAL_COLUMNS, *VERDICT_COLUMNS, *MEDIA_KEYS)
EMPTY = ("", "None", "null", "nan", "[]", "{}")  # The formats spell an empty cell in these ways.

FIRST_ROLE = re.compile(r"""\s*\[\s*\{.*?["'](?:role|from)["']\s*:\s*["'](\w+)["']""", re.DOTALL)


class Text(NamedTuple):
    chunks: Iterable[str]  # A chunk may have any length.


class Completion(NamedTuple):
    prompt: str
    completion: str


class Instruction(NamedTuple):
    """Alpaca's row is a chat, except to a model without a chat template."""

    chat: Chat

    def as_completion(self) -> Completion:
        *prompt, answer = (message["content"] for message in self.chat.messages)
        return Completion(BLANK_LINE.join(prompt), BLANK_LINE + answer)


Row = Text | Completion | Chat | Instruction


def columns_for(text_column: str) -> Columns:
    shapes = [[*shape] for shape in SHAPES] if text_column == TEXT_COLUMN else [[text_column]]
    return Columns(shapes, optional=OPTIONAL_COLUMNS)


def filled(record: Record, columns: Iterable[str]) -> dict[str, Any]:
    """The cells that are not empty, among those of the columns."""
    cells = {column: record.cells[column] for column in columns if column in record.cells}
    return {name: cell for name, cell in cells.items() if str(cell).strip() not in EMPTY}


def texts_in(record: Record, columns: Iterable[str]) -> list[str]:
    texts = (record.text(column) for column in columns if column in record.cells)
    return [text for text in texts if text.strip()]


def first_role(cell: object) -> str | None:
    """The role that opens a cell's list of messages. It is None if the cell is no such list, even spelt as text."""
    match = FIRST_ROLE.match(str(cell[:1]) if isinstance(cell, list) else str(cell))
    role = match[1].casefold() if match else ""
    return "assistant" if role in CALLING_ROLES else ROLES.get(role)


def messages_in(record: Record, column: str) -> list[Message]:
    return [message_of(record.place, fields) for fields in objects_in(record.place, column, record.cells[column])]


def history_in(record: Record, cell: object) -> list[Message]:
    """Earlier turns, which Alpaca's form holds as pairs of a question and an answer."""
    items = decoded(cell)
    if isinstance(items, list) and all(isinstance(item, list | tuple) and len(item) == 2 for item in items):
        items = [
            {"role": role, "content": text}
            for pair in items
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    return [message_of(record.place, fields) for fields in objects_in(record.place, "history", items)]


def unspaced(text: str) -> str:
    return "".join(text.split())


def require_context_in(record: Record, texts: list[str]) -> None:
    """A finished prompt or chat is not joined with other columns, so its `texts` must hold theirs already."""
    for column, cell in filled(record, CONTEXT_COLUMNS).items():
        items = decoded(cell)
        parts = [part for part in (items if isinstance(items, list) else [items]) if isinstance(part, str)]
        whole = unspaced("".join(texts))
        if unspaced(str(cell)) not in whole and any(unspaced(part) not in whole for part in parts):
            fault = f"the text of '{column}' is not in this row's prompt or messages, so it would be lost"
            raise BadInputError(f"{record.place}: {fault}; put it there, or remove the column")


def chat_of(record: Record, column: str, prompt: list[Message], answers: list[Message]) -> Chat:
    """Joins the messages with the row's other columns. Only `answers`, which are from `column`, can count."""
    place, cells = record.place, filled(record, CHAT_COLUMNS)
    own = prompt + answers
    opening = len(own[:1]) if own and own[0]["role"] in ("system", "developer") else 0
    system = [{"role": "system", "content": text} for text in texts_in(record, SYSTEM_COLUMNS)]
    if opening and [message["content"] for message in system] == [own[0]["content"]]:
        system = []
    messages = system + own[:opening] + history_in(record, cells.get("history", [])) + own[opening:]
    require_context_in(record, [message["content"] for message in messages])

    tools = objects_in(place, "tools", cells.get("tools", []))
    tools += map(nested, objects_in(place, "functions", cells.get("functions", [])))
    variables = decoded(cells.get("chat_template_kwargs", {}))
    if not isinstance(variables, dict):
        raise BadInputError(f"{place}: 'chat_template_kwargs' must be a JSON object, but is {shown(variables)}")
    if "documents" in cells:
        variables = variables | {"documents": objects_in(place, "documents", cells["documents"])}
    require_json(place, "the tools and the template's variables", [tools, variables])

    chat = Chat(place, messages, tools or None, len(messages) - len(answers) if prompt else 0, variables or None)
    if not any(map(chat.counts, range(len(messages)))):
        fault = f"'{column}' has no turn with the role 'assistant' and a weight of 1, so nothing would count"
        raise BadInputError(f"{place}: {fault}")
    for index, message in enumerate(messages):
        if chat.counts(index) and is_blank(message):
            fault = f"message {index + 1} (assistant) is blank, so the model would learn to answer nothing"
            raise BadInputError(f'{place}: {fault}; fill it in, give it "weight": 0, or remove the row')
    return chat


def pair_of(record: Record, question: str, answer: str) -> Row | None:
    """Reads two columns, each of which holds a text or messages."""
    asks_in_turns = isinstance(record.cells[question], list) or first_role(record.cells[question])
    answers_in_turns = first_role(record.cells[answer]) == "assistant" or (
        asks_in_turns and (isinstance(record.cells[answer], list) or first_role(record.cells[answer]))
    )
    columns = [question] if answer == "completion" else PROMPT_COLUMNS
    asked = "" if asks_in_turns else BLANK_LINE.join(dict.fromkeys(texts_in(record, columns)))
    answered = "" if answers_in_turns else record.text(answer)
    if not (asks_in_turns or answers_in_turns or (asked + answered).strip()):
        return None
    if not (answers_in_turns or answered.strip()):
        fault = f"this row has no '{answer}', so the model would learn to answer nothing"
        raise BadInputError(f"{record.place}: {fault}; fill it in, or remove the row")
    # Only a completion may follow an empty text, as a way to train on it alone. A null is a gap in any column.
    if not (asks_in_turns or asked or (answer == "completion" and isinstance(record.cells[question], str))):
        fault = f"this row has no '{question}', so the model would learn its '{answer}' without one"
        raise BadInputError(f"{record.place}: {fault}; fill it in, or remove the row")

    is_chat = asks_in_turns or answers_in_turns or filled(record, CHAT_COLUMNS)
    if not is_chat and question != "instruction":
        completion = Completion(BLANK_LINE.join([*texts_in(record, SYSTEM_COLUMNS), asked]), answered)
        require_context_in(record, [*completion])
        return completion
    prompt = messages_in(record, question) if asks_in_turns else [{"role": "user", "content": asked}]
    answers = messages_in(record, answer) if answers_in_turns else [{"role": "assistant", "content": answered}]
    chat = chat_of(record, answer, prompt, answers)
    return chat if is_chat else Instruction(chat)


def require_good_answer(record: Record) -> None:
    for column, cell in filled(record, VERDICT_COLUMNS).items():
        if str(cell).strip().casefold() in ("false", "0", "0.0"):
            fault = f"'{column}' is {cell}, which marks an answer that the model should not learn"
            raise BadInputError(f"{record.place}: {fault}; remove such rows, or the column if it means something else")


def require_no_media(record: Record) -> None:
    for column in filled(record, MEDIA_KEYS):
        raise BadInputError(f"{record.place}: a language model cannot take '{column}'; remove such rows, or the column")


def row_of(record: Record) -> Row | None:
    """Returns None for a blank row."""
    columns = (*record.cells,)
    shape = next((shape for shape in SHAPES if columns[: len(shape)] == shape), None)
    if shape in (None, (TEXT_COLUMN,)) and not first_role(record.cells[columns[0]]):
        text = record.text(columns[0])
        if shape and not text.strip() and (rivals := [*filled(record, RIVAL_COLUMNS)]):
            fault = f"this row's 'text' is blank, so its '{rivals[0]}' would be lost"
            raise BadInputError(f"{record.place}: {fault}; fill it in, or remove the column 'text'")
        return Text([text.replace("\r\n", "\n").replace("\r", "\n")]) if text.strip() else None
    require_good_answer(record)
    require_no_media(record)
    if shape and len(shape) == 2:
        return pair_of(record, *shape)
    return chat_of(record, columns[0], [], messages_in(record, columns[0]))


def rows_of(items: Iterable[Record | Iterator[str]]) -> Iterator[Row]:
    """Takes the rows of tables, and the chunks of plain files."""
    blank = Warnings()
    for item in items:
        if not isinstance(item, Record):
            yield Text(item)
        elif row := row_of(item):
            yield row
        else:
            blank.add(f"{item.place}: warning: this row has no '{next(iter(item.cells))}', so it is passed over")
    blank.report()
