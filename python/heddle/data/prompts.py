"""Reads the prompts that a language model is asked to answer, and gives each the tokens that training would give it."""

import json
from collections.abc import Iterator
from pathlib import Path

from heddle.data import formats
from heddle.data.chat.losses import MarkedChat
from heddle.data.chat.template import ChatTemplate, templates_of
from heddle.data.chat.turns import ChatSpeller
from heddle.data.files import DataFile
from heddle.data.messages import BadInputError
from heddle.data.readers import text
from heddle.data.readers.tables import Columns, Record, column_name, encodable
from heddle.data.rows import (
    OPTIONAL_COLUMNS,
    Chat,
    Completion,
    Instruction,
    chat_of,
    messages_in,
    pair_of,
    require_no_media,
)
from heddle.data.vocabulary import Vocabulary

CHAT_COLUMNS = ("messages", "conversations", "conversation")
QUESTION_COLUMNS = ("prompt", "instruction", "question", "input", formats.TEXT_COLUMN)
# A row is read as one to train on, with this in the place of the answer.
STAND_IN = {"role": "assistant", "content": "?"}

Prompt = str | Chat | Instruction


def listed_in(file: DataFile) -> Iterator[Record]:
    """The items of a JSON array of texts, or of lists of messages."""
    try:
        items = json.loads("".join(text.chunks(file)))
    except ValueError as error:
        raise BadInputError(f"{file}: not valid JSON ({error})") from error
    for number, item in enumerate(items, 1):
        yield Record(f"{file}: row {number}", {"messages" if isinstance(item, list) else "prompt": item})


def records_in(file: DataFile, text_column: str) -> Iterator[Record]:
    """A table's rows, a JSON array's items, or each line that is not blank."""
    names = (*CHAT_COLUMNS, *QUESTION_COLUMNS) if text_column == formats.TEXT_COLUMN else (column_name(text_column),)
    advice = "A plain prompt's column is 'prompt', or the one that --text-column names"
    columns = Columns([[name] for name in names], (*OPTIONAL_COLUMNS, "completion"), advice)
    reader = formats.reader_of(file)
    if file.suffix == ".json" and "".join(text.opening(file).split()).startswith(('["', "[[")):
        return listed_in(file)
    if formats.is_list_of_lines(file, reader, columns):
        lines = enumerate(text.lines(file), 1)
        return (Record(f"{file}:{number}", {"prompt": line.rstrip("\n")}) for number, line in lines if line.strip())
    return reader(file, columns)


def prompt_of(record: Record, is_chat: bool) -> Prompt:
    """A chat that ends with an answer is asked for that answer. With `is_chat`, a plain prompt is a user's turn."""
    require_no_media(record)
    column = next(iter(record.cells))
    if column in CHAT_COLUMNS:
        messages = messages_in(record, column)
        if messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if not messages:
            raise BadInputError(f"{record.place}: '{column}' has no message to answer")
        return chat_of(record, column, messages, [STAND_IN])
    # As in training, other columns such as `input` join a question, unless a `completion` goes on from it.
    is_alone = column not in QUESTION_COLUMNS[:-1] or (column == "prompt" and "completion" in record.cells)
    answer = "completion" if is_alone else "answer"
    if record.cells[column] is None or not str(record.cells[column]).strip():
        raise BadInputError(f"{record.place}: this row has no '{column}'; fill it in, or remove the row")
    cells = record.cells | {answer: [STAND_IN] if is_chat else STAND_IN["content"]}
    row = pair_of(Record(record.place, cells), column, answer)
    assert isinstance(row, Completion | Chat | Instruction), "the row has a question and an answer"
    return row.prompt if isinstance(row, Completion) else row


def text_of(prompt: Prompt) -> str:
    """Of a chat, the last message that is answered."""
    if isinstance(prompt, str):
        return prompt
    return str((prompt.chat if isinstance(prompt, Instruction) else prompt).messages[-2]["content"])


class PromptSpeller:
    """Tokenizes prompts. Each chat among them ends with a stand-in for the answer."""

    def __init__(self, vocabulary: Vocabulary, model: Path, is_chat: bool, system: str | None) -> None:
        """With `is_chat`, a plain text is a user's turn. `system` opens each chat that has no system message."""
        self.vocabulary, self.model, self.is_chat, self.system = vocabulary, model, is_chat, system
        self.template_names = templates_of(model).keys()
        self.templates: dict[str, ChatTemplate] = {}

    def turn_ends(self) -> list[int]:
        return [template.turn_end for template in self.templates.values() if template.turn_end is not None]

    def chat_tokens(self, chat: Chat) -> list[int]:
        if self.system is not None and chat.messages[0]["role"] not in ("system", "developer"):
            chat = chat._replace(messages=[{"role": "system", "content": self.system}, *chat.messages])
        chat = chat._replace(messages=chat.messages[:-1], context=len(chat.messages))
        name = "tool_use" if chat.tools and "tool_use" in self.template_names else "default"
        if name not in self.templates:
            self.templates[name] = ChatTemplate(self.model, self.vocabulary, chat.place, name)
        template, marked = self.templates[name], MarkedChat(chat)
        ChatSpeller(template).require_known_roles(chat)
        spelt = template.render(marked.chat, marked.chat.messages, asks=True)
        marked.require(0, len(chat.messages) - 1, spelt, template.source)
        return next(self.vocabulary.tokenize([template.render(chat, chat.messages, asks=True)])).ids

    def tokens(self, prompt: Prompt, place: str) -> list[int]:
        if isinstance(prompt, Instruction):
            prompt = prompt.chat if self.template_names else prompt.as_completion().prompt
        if isinstance(prompt, str) and self.is_chat:
            prompt = Chat(place, [{"role": "user", "content": prompt}, STAND_IN])
        vocabulary = self.vocabulary
        if isinstance(prompt, Chat):
            ids = self.chat_tokens(prompt)
        else:
            ids = vocabulary.opened(next(vocabulary.tokenize([encodable(prompt)])).ids)
        ids = ids or [token for token in (vocabulary.start, vocabulary.end) if token is not None][:1]
        if not ids:
            raise BadInputError("the prompt is empty, and this model has no token that starts a text")
        return ids
