"""Makes a chat's examples, in which each answer follows the very tokens that precede it at generation.

Many templates rewrite a turn once another follows: they cut its thought, or move the system text to the last question.
So each turn is spelt out alone, after its own generation prompt. Turns share an example where a later one's text starts
with the earlier one's, which under most templates leaves one example for the whole chat.
"""

import itertools
from typing import NamedTuple

from heddle.data.chat.dialect import ANSWER, MARK
from heddle.data.chat.forms import ROLES, Chat, Message, thought_in
from heddle.data.chat.losses import ENABLE_THINKING, MarkedChat
from heddle.data.chat.template import LONGEST_TOKEN, ChatTemplate, RefusedChatError, without_open_thought
from heddle.data.messages import BadInputError
from heddle.data.vocabulary import Span

# Spelling out each turn's whole past takes quadratic time, so a chat with more answers first tries a short cut.
FEW_ANSWERS = 16
MOST_SEPARATE_ANSWERS = 250  # Where the short cut fails, the tokens are quadratic too.


class Turn(NamedTuple):
    prompt: str
    answer: str  # The answer includes the token that ends the turn.


class Example(NamedTuple):
    text: str
    answers: dict[int, Span]  # The keys are the indices of their messages.
    is_joined: bool = True  # If not, the text's one answer is tokenized apart from its prompt.


def lost_turn(chat: Chat, index: int) -> BadInputError:
    fault = f"cannot tell where the model's chat template puts message {index + 1}"
    return BadInputError(f"{chat.place}: {fault}; write the chat out as a 'prompt' and a 'completion'")


def rest_of_thought(prompt: str, answer: str) -> str:
    """An answer as it goes on from a prompt, which may have opened <think>. Without a thought, it closes that."""
    if without_open_thought(prompt) == prompt:
        return answer
    if "</think>" not in answer:
        return f"\n</think>\n\n{answer}"
    before, tag, rest = answer.partition("<think>")
    return rest.removeprefix(prompt.rpartition("<think>")[2]) if tag and not before.strip() else answer


class ChatSpeller:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.turn_ends: set[int] = set()  # The tokens that have ended an answer.

    def start_of_answer(self, chat: Chat, history: list[Message]) -> str:
        """The text before an answer as the template writes it once the answer is there."""
        before, mark, _ = self.template.render(chat, [*history, ANSWER]).partition(MARK)
        if not mark:
            raise lost_turn(chat, len(history))
        return before.removesuffix(self.template.opening)

    def answer_after(self, prompt: str, chat: Chat, messages: list[Message]) -> str:
        """What the model has to write after its generation prompt to give the last message."""
        whole, message = self.template.render(chat, messages), self.template.dialect.with_thought_in_place(messages[-1])
        follows_prompt = whole.startswith(prompt) and whole != prompt
        answer = whole.removeprefix(prompt) if follows_prompt else self.answer_in(whole, prompt, chat, messages)
        thought = thought_in(message)
        if thought and self.template.dialect.cuts_thoughts and "</think>" not in answer:
            return rest_of_thought(prompt, f"<think>{thought[1]}</think>{answer}")
        return answer if follows_prompt else rest_of_thought(prompt, answer)

    def answer_in(self, whole: str, prompt: str, chat: Chat, messages: list[Message]) -> str:
        """Finds the last message in a text that does not start with the generation prompt."""
        *history, message = messages
        has_thought = thought_in(message) or message.get("reasoning_content")
        if not has_thought:  # Where the prompt opens a thought, the answer has an empty one.
            before, _, rest = self.template.render(chat, [*history, message | {"reasoning_content": MARK}]).partition(
                MARK
            )
            if rest and before == prompt:
                return rest

        before = self.start_of_answer(chat, history)
        if has_thought and prompt.startswith(before) and whole != prompt and without_open_thought(prompt) == prompt:
            raise BadInputError(
                f"{chat.place}: the model's generation prompt rules out the thought of message {len(messages)}; "
                f"{ENABLE_THINKING}, or remove the thought"
            )
        if not whole.startswith(before):
            raise lost_turn(chat, len(history))
        # White space that opens the answer is the model's to write, and what the prompt writes ahead of it is not.
        answer = whole.removeprefix(before if prompt.startswith(before) or prompt[-1:].isspace() else before.rstrip())
        starts = (answer[:size] for size in range(LONGEST_TOKEN, 1, -1))
        return answer.removeprefix(next((s for s in starts if prompt.endswith(s) and not before.endswith(s)), ""))

    def turn(self, chat: Chat, messages: list[Message]) -> Turn:
        """The last of the messages, as it is generated."""
        history, template = messages[:-1], self.template
        prompt = template.render(chat, history, asks=True) if history else self.start_of_answer(chat, [])
        answer = self.answer_after(prompt, chat, messages).removesuffix(template.trailer)
        answer += template.unwritten_ends.get("tool_calls" in messages[-1], "")
        return Turn(prompt, template.ended(answer, chat))

    def span_at(self, start: int, text: str, answer: str) -> Span | None:
        """Where a text has the answer, if that is at `start`. An earlier turn may lack an empty thought."""
        forms = (answer, answer.removeprefix(self.template.opening))
        return next(((start, start + len(form)) for form in forms if text.startswith(form, start)), None)

    def span_in(self, text: str, turn: Turn) -> Span | None:
        return self.span_at(len(turn.prompt), text, turn.answer) if text.startswith(turn.prompt) else None

    def has_prompts_tokens(self, text: str, start: int) -> bool:
        """Whether the tokens before an answer are those that they are without it."""
        left = max(0, start - LONGEST_TOKEN)
        prompt, both = (self.template.vocabulary.ids_of(text[left:end]) for end in (start, start + LONGEST_TOKEN))
        return both[: len(prompt)] == prompt

    def turn_by_turn(self, chat: Chat, indices: list[int], whole: str) -> list[Example]:
        if len(indices) > MOST_SEPARATE_ANSWERS:
            raise BadInputError(
                f"{chat.place}: this chat has {len(indices)} answers, but the limit is {MOST_SEPARATE_ANSWERS} where "
                "the model's chat template makes each an example of its own; split the chat"
            )
        turns = {}
        for index in indices:
            try:
                turns[index] = self.turn(chat, chat.messages[: index + 1])
            except RefusedChatError as error:
                advice = f'it cannot ask for message {index + 1}, so give that one "weight": 0'
                raise BadInputError(f"{error} ({advice})") from error

        examples = [Example(whole, {})]
        for index, turn in reversed(turns.items()):
            last = examples[-1]
            span = self.span_in(last.text, turn) if last.is_joined else None
            if span and self.has_prompts_tokens(last.text, span[0]):
                last.answers[index] = span
            else:
                text, start = turn.prompt + turn.answer, len(turn.prompt)
                examples.append(Example(text, {index: (start, len(text))}, self.has_prompts_tokens(text, start)))
        return [example for example in reversed(examples) if example.answers]

    def in_one_pass(self, chat: Chat, indices: list[int]) -> Example | None:
        """The one example of a long chat, if it has only one.

        Each answer is spelt out in a short chat: the messages before the first answer, and then those from the previous
        answer on. The whole chat's text must be made of just what these short chats add.
        """
        head, text = chat.messages[: indices[0]], "".join(self.turn(chat, chat.messages[: indices[-1] + 1]))
        first = previous = self.turn(chat, [*head, chat.messages[indices[0]]])
        span, answers = self.span_in(text, first), {}
        for index, following in itertools.zip_longest(indices, indices[1:]):
            if not span or not self.has_prompts_tokens(text, span[0]):
                return None
            answers[index] = span
            if following is not None:
                turn = self.turn(chat, head + chat.messages[index : following + 1])
                earlier = self.span_in(turn.prompt, Turn(first.prompt, previous.answer))
                if not earlier or not text.startswith(between := turn.prompt[earlier[1] :], span[1]):
                    return None
                span, previous = self.span_at(span[1] + len(between), text, turn.answer), turn
        return Example(text, answers)

    def require_known_roles(self, chat: Chat) -> None:
        """Many templates write any role, and an answer under a misspelt one would never count."""
        for role in {message["role"] for message in chat.messages} - set(ROLES.values()):
            if f"'{role}'" not in self.template.source and f'"{role}"' not in self.template.source:
                raise BadInputError(f"{chat.place}: the role '{role}' is unknown; use system, user, assistant or tool")

    def examples(self, chat: Chat) -> list[Example]:
        self.require_known_roles(chat)
        whole = self.template.render(chat, chat.messages)
        indices = [index for index in range(len(chat.messages)) if chat.counts(index)]
        single = self.in_one_pass(chat, indices) if len(indices) > FEW_ANSWERS else None
        examples = [single] if single else self.turn_by_turn(chat, indices, whole)

        marked, first = MarkedChat(chat), 0
        for example in examples:
            last = max(example.answers)
            text = "".join(self.turn(marked.chat, marked.chat.messages[: last + 1]))
            marked.require(first, last, text, self.template.source)
            first = last + 1
            ends = (self.template.end_of(example.text[start:end]) for start, end in example.answers.values())
            self.turn_ends.update(number for number in ends if number is not None)
        return examples
