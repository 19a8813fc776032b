"""Runs a model's chat template, and finds out from sample chats how it opens and ends an assistant's turn."""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from heddle.data.chat.dialect import ANSWER, CALLING, MARK, QUESTION, RESULT, TOOL, dialect_of
from heddle.data.chat.forms import Chat, Message, nested
from heddle.data.messages import BadInputError
from heddle.data.readers.tables import encodable
from heddle.data.tokenizer import named_tokens, settings_of
from heddle.data.vocabulary import Vocabulary

LONGEST_TOKEN = 64  # in characters
SECONDS_PER_TEXT = 5  # of processor time, so that a busy machine does not count


class RefusedChatError(BadInputError):
    """A template has failed on a chat."""


def templates_of(model: Path) -> dict[str, str]:
    """A model's templates by name. As in transformers, files of their own outrank tokenizer_config.json."""
    files = {file.stem: file for file in model.glob("additional_chat_templates/*.jinja")}
    if (default := model / "chat_template.jinja").exists():
        files["default"] = default
    found = settings_of(model).get("chat_template") or settings_of(model, "chat_template.json").get("chat_template")
    try:
        if isinstance(found, list):
            found = {entry["name"]: entry["template"] for entry in found}
        configured = {"default": found} if isinstance(found, str) else dict(found or {})
        own = {name: file.read_text("utf-8") for name, file in files.items()}
    except (KeyError, TypeError, ValueError) as error:
        raise BadInputError(f"the chat templates of {model.resolve()} cannot be read: {error!r}") from error
    return own if "default" in own else configured | own


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raises TimeoutError in the block, again and again, since Jinja's compiler swallows errors."""

    def expire(*_: object) -> None:
        raise TimeoutError

    handler = signal.signal(signal.SIGVTALRM, expire)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, seconds / 100)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)


def without_open_thought(prompt: str) -> str:
    return prompt.rpartition("<think>")[0] if prompt.rstrip().endswith("<think>") else prompt


class ChatTemplate:
    def __init__(self, model: Path, vocabulary: Vocabulary, place: str, name: str = "default") -> None:
        """`place` names the first chat, for messages."""
        if not (source := templates_of(model).get(name)):
            advice = "take an instruction-tuned model, put a chat_template.jinja in its folder, or use plain prompts"
            raise BadInputError(f"{place}: the model has no chat template, which messages need; {advice}")
        # An error must name the package that is missing, and transformers does not install jinja2.
        import jinja2  # noqa: F401
        import transformers  # noqa: F401

        self.source, self.vocabulary, self.tokens = source, vocabulary, named_tokens(model)
        self.sample = Chat(place, [], [nested(TOOL)] if name == "tool_use" else None)
        self.dialect = dialect_of(source, self.attempt)

        # The header is what opens a turn in a template without a generation prompt.
        self.header = ""
        before, _, after = self.render(self.sample, [QUESTION, ANSWER]).partition(MARK)
        prompt = self.render(self.sample, [QUESTION], asks=True)
        asked = without_open_thought(prompt)
        # The opening stands between the generation prompt and a plain answer, as Qwen3's empty thought does.
        self.opening = before.removeprefix(asked) if before.startswith(asked) else ""
        if self.opening.strip() and prompt == self.render(self.sample, [QUESTION]):
            self.header, self.opening = self.opening, ""

        # The closing is what ends an answer, up to the token `turn_end`, and the trailer is what follows it.
        self.turn_end = self.end_token_in(after)
        if self.turn_end is None:
            self.closing = after.rstrip() or after
        else:
            self.closing = "".join(after.partition(vocabulary.added[self.turn_end])[:2])
        self.trailer = after.removeprefix(self.closing)

        # Where a template writes nothing after a turn, as GLM's does, the token that opens the next one ends it.
        self.unwritten_ends = (
            {} if after else {False: self.opener(ANSWER, QUESTION), True: self.opener(CALLING, RESULT)}
        )

    def run(self, chat: Chat, messages: list[Message], asks: bool) -> str:
        # Unlike apply_chat_template, this keeps a null content, without which DeepSeek's templates write no call.
        from transformers.utils.chat_template_utils import render_jinja_template

        variables: dict[str, Any] = self.tokens | (chat.variables or {})
        try:
            with time_limit(SECONDS_PER_TEXT):
                texts_and_masks: Any = render_jinja_template(
                    [messages], chat.tools, chat_template=self.source, add_generation_prompt=asks, **variables
                )
        except ImportError as error:
            raise BadInputError(str(error)) from error
        except TimeoutError as error:
            fault = f"the model's chat template has not ended after {SECONDS_PER_TEXT} seconds"
            raise BadInputError(f"{chat.place}: {fault}; mend the template, or split a very long chat") from error
        except Exception as error:  # A template is a program, which may fail in any way.
            raise RefusedChatError(f"{chat.place}: the model's chat template refuses this chat: {error}") from error
        return encodable(texts_and_masks[0][0])

    def attempt(self, messages: list[Message], tools: list[Message] | None = None) -> str:
        try:
            return self.run(self.sample._replace(tools=tools or self.sample.tools), messages, asks=False)
        except RefusedChatError:
            return ""

    def render(self, chat: Chat, messages: list[Message], asks: bool = False) -> str:
        """Spells out messages with a chat's tools. With `asks`, the text ends where the assistant's answer starts."""
        tools = chat.tools and [*map(self.dialect.tool_shape, chat.tools)]
        text = self.run(chat._replace(tools=tools), [*map(self.dialect.message, messages)], asks)
        return text + self.header if asks else text

    def tokens_in(self, text: str) -> list[int]:
        """The added tokens of a text, in order."""
        ids = self.vocabulary.ids_of(text)
        return [number for number in ids if self.vocabulary.added.get(number, "").strip()]

    def following(self, answer: Message, *later: Message) -> str:
        """What the template writes after a sample answer's mark."""
        return self.attempt([*map(self.dialect.message, [QUESTION, answer, *later])]).partition(MARK)[2]

    def end_token_in(self, after: str) -> int | None:
        """The first token after an answer at which the model stops, if every turn has it, or else the first."""
        last, earlier = self.tokens_in(after), self.tokens_in(self.following(ANSWER, QUESTION))
        stops = [a for a, b in zip(last, earlier, strict=False) if a == b and a in self.vocabulary.stops]
        return next(iter(stops + last), None)

    def end_of(self, answer: str) -> int | None:
        """The token that ends an answer. A template may end a call with another token than it ends a text with."""
        if self.closing and answer.endswith(self.closing):
            return self.turn_end
        last = self.tokens_in(answer[-LONGEST_TOKEN:])[-1:]
        return last[0] if last and answer.rstrip().endswith(self.vocabulary.added[last[0]].rstrip()) else None

    def ended(self, answer: str, chat: Chat) -> str:
        """Where a template ends a turn with plain text, the model's end token takes that text's place."""
        if self.turn_end is not None or self.end_of(answer) is not None:
            return answer
        end = "" if self.vocabulary.end is None else self.vocabulary.added.get(self.vocabulary.end, "")
        if not self.tokens_in(end):
            raise BadInputError(
                f"{chat.place}: the model's chat template ends a turn with no special token, and the model has no end "
                "token, so generation could not stop; name an eos_token in tokenizer_config.json"
            )
        return answer.removesuffix(self.closing.rstrip()) + end

    def opener(self, answer: Message, later: Message) -> str:
        """The token that opens the turn after an answer, or else the model's end token."""
        between = self.following(answer, later).removeprefix(self.following(answer))
        added = self.vocabulary.added
        return next(
            (added[number] for number in [*self.tokens_in(between), self.vocabulary.end] if number in added), ""
        )
