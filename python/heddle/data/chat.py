"""Spells a chat out with the model's own template, and finds the assistant's turns in the result.

Few templates mark those turns, and many trim a turn or rewrite it once another follows. So the chat is spelt out again
with a mark in place of one turn: the text that the two versions share before and after the mark is not that turn.
"""

import re
import uuid
from pathlib import Path
from typing import Any

from heddle.data.messages import BadInputError
from heddle.data.readers.tables import encodable
from heddle.data.rows import Chat, Message
from heddle.data.tokenizer import settings_of
from heddle.data.vocabulary import Span, Vocabulary, named_tokens

MARK = uuid.uuid4().hex
MARKED_TURN = {"role": "assistant", "content": MARK}
QUESTION = {"role": "user", "content": "Why?"}


def template_of(model: Path) -> Any:
    """A model's template, or its list of named templates, or None."""
    if (file := model / "chat_template.jinja").exists():
        return file.read_text("utf-8")
    return settings_of(model).get("chat_template") or settings_of(model, "chat_template.json").get("chat_template")


class ChatTemplate:
    def __init__(self, model: Path, vocabulary: Vocabulary, place: str) -> None:
        """`place` names the first chat, for messages."""
        if not (template := template_of(model)):
            advice = "take an instruction-tuned model, put a chat_template.jinja in its folder, or use plain prompts"
            raise BadInputError(f"{place}: the model has no chat template, which messages need; {advice}")
        import jinja2  # noqa: F401  # transformers does not install it, and would not name it as a missing module.
        import tokenizers
        from transformers import PreTrainedTokenizerFast

        # This one only renders, so it needs no vocabulary. Unlike AutoTokenizer, it does not import torch.
        empty = tokenizers.Tokenizer(tokenizers.models.BPE())
        self.renderer = PreTrainedTokenizerFast(tokenizer_object=empty, chat_template=template, **named_tokens(model))

        sample = Chat(place, [QUESTION])
        before, _, after = self.render(sample, [QUESTION, MARKED_TURN]).partition(MARK)
        prompt = self.render(sample, [QUESTION], asks=True)
        extra = before.removeprefix(prompt) if before.startswith(prompt) else ""
        # The model itself writes what follows the generation prompt, such as Qwen3's empty think block. In a template
        # without a generation prompt, more than white space there is the turn's header.
        self.opening = extra if extra.isspace() or prompt != self.render(sample, [QUESTION]) else ""

        # A turn ends with the first added token after its content, or else with all that the template writes there.
        added = vocabulary.added
        found = [number for number, token in added.items() if token.strip() and token in after]
        self.turn_end = min(found, key=lambda number: (after.index(added[number]), -len(added[number])), default=None)
        if self.turn_end is None:
            self.closing = after.rstrip() or after
        else:
            self.closing = "".join(after.partition(added[self.turn_end])[:2])
        stops = [added[number] for number in [*vocabulary.stops, self.turn_end] if number in added]
        self.stop = re.compile("|".join(map(re.escape, stops or [self.closing])))

    def render(self, chat: Chat, messages: list[Message], asks: bool = False) -> str:
        """Spells out messages with a chat's tools. With `asks`, the text ends where the assistant's answer starts."""
        try:
            text = self.renderer.apply_chat_template(messages, chat.tools, add_generation_prompt=asks, tokenize=False)
        except ImportError as error:
            raise BadInputError(str(error)) from error
        except Exception as error:  # A template is a program, which may fail in any way.
            raise BadInputError(f"{chat.place}: the model's chat template refuses this chat: {error}") from error
        return encodable(str(text))

    def span_of(self, chat: Chat, text: str, turn: int) -> Span:
        """Where one of the assistant's turns is in the chat's text, from after its header to its end token."""
        later, calls_tools = chat.messages[turn + 1 :], bool(chat.messages[turn].get("tool_calls"))
        while calls_tools and later and later[0]["role"] != "user":  # A template may refuse results without a call.
            later = later[1:]
        before, mark, after = self.render(chat, [*chat.messages[:turn], MARKED_TURN, *later]).partition(MARK)
        before = before.removesuffix(self.opening)
        if mark and text.startswith(before):
            if calls_tools and (stop := self.stop.search(text, len(before))):
                return len(before), stop.end()
            rest = after.removeprefix(self.closing) if after.startswith(self.closing) else after.lstrip()
            if text.endswith(rest):
                return len(before), len(text) - len(rest)
        raise BadInputError(
            f"{chat.place}: cannot tell where the model's chat template puts message {turn + 1}; "
            "write the chat out as a 'prompt' and a 'completion'"
        )

    def spell(self, chat: Chat) -> tuple[str, list[Span]]:
        """The chat's text, and the spans of it that count in the loss."""
        text = self.render(chat, chat.messages)
        turns = (turn for turn in range(chat.context, len(chat.messages)) if chat.messages[turn]["role"] == "assistant")
        return text, [self.span_of(chat, text, turn) for turn in turns]
