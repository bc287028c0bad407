"""Finds each reply in a rendered chat, and checks on the way that the template has lost nothing.

How a template opens and ends a reply is learned from chats whose words are known. A real chat is then
followed turn by turn through its own rendering, so the template needs no {% generation %} markers.
"""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from torchft.errors import BadRecordError, DataError
from torchft.tokenizer.chat_template import Message
from torchft.tokenizer.text_encoder import any_of, common_start

Render = Callable[..., str]  # of messages, and of `prompt=True` for the generation prompt

OTHER_TEMPLATE = "set model.chat_template to a template that writes them, or take them out of the data"
THINK_TAGS = re.compile(r"</?think>")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_SYSTEM, _ASK, _REPLY, _ASK_AGAIN, _LAST_REPLY, _RESULT, _CALLED, _ARGUMENT, _OFFERED, _THOUGHT = (
    f"Probe{n}Word" for n in range(10)
)
_CHAT: list[Message] = [
    {"role": role, "content": word}
    for role, word in zip(["user", "assistant"] * 2, [_ASK, _REPLY, _ASK_AGAIN, _LAST_REPLY], strict=True)
]
_CALL = {"id": "123456789", "type": "function", "function": {"name": _CALLED, "arguments": {"a": _ARGUMENT}}}
_TOOL_CHAT: list[Message] = [
    _CHAT[0],
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "name": _CALLED, "tool_call_id": "123456789", "content": _RESULT},
    _CHAT[3],
]
_TAGGED_RESULT = re.compile(rf"(?P<opening>[<\[](\w+)[>\]])\s*{_RESULT}\s*(?P<closing>[<\[]/\2[>\]])")
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "c"}}}
PROBE_TOOLS = [
    {"type": "function", "function": {"name": _OFFERED, "description": "d", "parameters": _PARAMETERS}}
]


class Reply(NamedTuple):
    """Positions in a rendering."""

    opened: int  # the end of its header
    start: int  # after what the generation prompt gives too
    end: int  # after its end-of-turn token
    has_reasoning: bool  # all that it came with


class ReplyFinder:
    """For one template, with its arguments, and with or without tools."""

    def __init__(self, render: Render, added_tokens: list[str]) -> None:
        self._render = render
        added = re.compile(any_of(added_tokens))
        self._mark = re.compile(rf"{added.pattern}|<[^<>\s]+>|\[[A-Z_/]+\]")
        try:
            text, asked, prompt = render(_CHAT), render(_CHAT[:1]), render(_CHAT[:1], prompt=True)
        except BadRecordError as error:
            raise _unusable(f"given a plain one of four turns, {error}") from None
        self._learn_header(_after(prompt, _ASK), _between(text, _ASK, _REPLY), _after(asked, _ASK))
        self._learn_endings(_after(text, _LAST_REPLY), _between(text, _REPLY, _ASK_AGAIN))
        self._result_header, self._call_ending, self._ending = self._header, self.ending, self._endings()
        if not self._finds(_CHAT, [_REPLY, _LAST_REPLY], [_ASK, _ASK_AGAIN]):
            raise _unusable("it does not open and end each reply in the same way")

        with_system = self._try([{"role": "system", "content": _SYSTEM}, *_CHAT[:3]], prompt=True)
        self.writes_system, self.writes_tools = _SYSTEM in with_system, _OFFERED in prompt
        self.result_tags: tuple[str, str] | None = None  # what it puts around a tool's result
        self.writes_calls = self._learn_calls()
        thinking = dict.fromkeys(REASONING_KEYS, _THOUGHT)
        replies = [self._try([_CHAT[0], reply | thinking]) for reply in (_CHAT[1], _TOOL_CHAT[1])]
        self.writes_reasoning = any(_THOUGHT in reply for reply in replies)

        # What only the template may write. Some tokenizers do not call the tokens between turns special.
        between = _between(text, _REPLY, _ASK_AGAIN) + _after(asked, _ASK) + self._header + self.ending
        self.marks = [self._header, self._result_header, self._call_ending, self.ending, self._history_ending]
        self.marks += filter(str.strip, added.findall(between))
        self.stop_tokens = [self._last_mark(self.ending), self._last_mark(self._call_ending)]

        # What tells text that this template has rendered already.
        self.sample, self.headers = text, [self._header, self._result_header]
        self.markers = set(filter(str.strip, self._mark.findall(THINK_TAGS.sub("", text + with_system))))
        # What it writes between the generation prompt and a reply's first word, such as Llama 2's space.
        lead = self._try(_CHAT[:2]).partition(_REPLY)[0]
        self._before_reply = lead.removeprefix(prompt) if lead.startswith(prompt) else ""

    def find(self, text: str, messages: list[Message]) -> list[Reply]:
        """Each reply. It is an error if a turn other than the system's is missing."""
        replies, position, previous = [], 0, ""
        for number, message in enumerate(messages, 1):
            role = message["role"]
            if role == "assistant":
                replies.append(self._find_reply(text, position, message, previous, number))
                position = replies[-1].end
            elif role != "system":
                found = -1
                if role == previous == "tool" and self._result_header != self._header:
                    # Each result ends in that mark, and this one's text may occur in the one before.
                    found = locate(
                        text, message["content"], text.find(self._result_header, position) + 1 or len(text)
                    )
                position = found if found >= 0 else locate(text, message["content"], position)
                if position < 0:
                    raise _dropped(f"turn {number}, from the {role}, or a part of it")
            previous = role
        return replies

    def closed(self, text: str, last: Message) -> str:
        """A whole chat's text. Where the next turn's header ends a reply (GLM), the last gets one too."""
        if self._writes_ending or last["role"] != "assistant":
            return text
        return text.rstrip() + (self._call_ending if "tool_calls" in last else self.ending)

    def given_by(self, prompt: str, previous: str) -> str:
        """What a generation prompt has after its header."""
        return prompt.rpartition(self._result_header if previous == "tool" else self._header)[2]

    def with_start_of_reply(self, prompt: str, start: str) -> str:
        """A generation prompt and then a reply's first words, for the model to go on from."""
        if "<think>" not in start:
            return prompt + self._before_reply + start
        # The reply opens its own reasoning, which takes the place of what the template would open.
        before, header, given = prompt.rpartition(self._header)
        return before + header + (given + self._before_reply).partition("<think>")[0] + start

    def _find_reply(self, text: str, position: int, message: Message, previous: str, number: int) -> Reply:
        header = self._result_header if previous == "tool" else self._header
        opened = text.find(header, position) + len(header)
        if opened < len(header) + position:
            raise BadRecordError(
                f"the chat template writes no header before turn {number}, so that there is no telling which "
                "tokens are whose: make the user and the assistant take turns"
            )
        start = opened + next(len(given) for given in self._given if text.startswith(given, opened))
        thoughts, answer = split_reasoning(message)
        # The reasoning may be dropped, and must not be taken from a later turn that has the same words.
        limit = match.end() if thoughts and (match := self._final.search(text, opened)) else len(text)
        position = opened
        for thought in thoughts:
            position = locate(text[:limit], thought, position) if position >= 0 else -1
        has_reasoning, position = position >= 0, max(position, opened)

        calls, ending = message.get("tool_calls", ()), self._ending
        for name in (call["function"]["name"] for call in calls) if calls else [answer]:
            if (position := locate(text, name, position)) < 0:
                raise _dropped(
                    f"some of the tool calls of turn {number}" if calls else f"turn {number}, or a part of it"
                )
        if calls and self._call_ending != self.ending:
            ending = re.compile(re.escape(self._call_ending))
        if (end := ending.search(text, position)) is None:
            if calls:  # the last one's name was found in a later turn
                raise _dropped(f"some of the tool calls of turn {number}")
            raise BadRecordError(f"the chat template writes no end-of-turn token after turn {number}")
        if calls and locate(text[: end.end()], answer, opened) < 0:
            raise _dropped(f"the text beside the tool calls of turn {number}")
        return Reply(opened, start, end.end(), has_reasoning)

    def _learn_header(self, prompt: str, history: str, user_ending: str) -> None:
        """Each argument is what follows the user's text: in a prompt, up to an earlier reply, and alone."""
        lead = common_start(prompt, history)
        stable = THINK_TAGS.split(lead)[0]  # what follows depends on the reply's reasoning
        # Mistral has no header: its replies follow the end of the user's turn.
        self._header = stable.removeprefix(common_start(stable, user_ending)).strip() or stable.strip()
        if not self._header:
            raise _unusable("it writes nothing before a reply")
        # What generation starts from is given to the model, and so not learned.
        self._given = [*(text.rpartition(self._header)[2] for text in (prompt, lead, stable)), ""]
        self.opens_reasoning = self._given[0].rstrip().endswith("<think>")

    def _learn_endings(self, last: str, history: str) -> None:
        """The arguments are what follows the last reply's text, and an earlier one's."""
        self._writes_ending = bool(last.strip())
        self._history_ending = self._first_mark(history)
        # Some templates write a reply's header at the end of every chat.
        if self._header in last and (before := self._mark.search(last.strip())):
            last = before[0]
        self.ending = common_start(last, history).strip() or self._first_mark(last) or self._history_ending
        if self.ending.startswith(self._history_ending):
            self._history_ending = self.ending
        if not (self._writes_ending or self._mark.fullmatch(self.ending)):
            raise _unusable("it writes nothing after a reply")

    def _endings(self) -> re.Pattern[str]:
        self._final = re.compile(re.escape(self.ending))
        endings = [self.ending, self._history_ending]
        for role in () if self._writes_ending else ("system", "tool"):  # whichever header comes next
            text = self._try([*_CHAT[:2], {"role": role, "content": _ASK_AGAIN}])
            endings.append(self._first_mark(_between(text, _REPLY, _ASK_AGAIN)))
        return re.compile(any_of(filter(None, endings)))

    def _learn_calls(self) -> bool:
        text, called = self._try(_TOOL_CHAT), _after(self._try(_TOOL_CHAT[:2]), _ARGUMENT)
        if _ARGUMENT not in text or _RESULT not in text:
            return False
        if tags := _TAGGED_RESULT.search(text):
            self.result_tags = tags["opening"], tags["closing"]
        lead = common_start(_after(self._try(_TOOL_CHAT[:3], prompt=True), _RESULT), _after(text, _RESULT))
        if self._header not in lead:  # as Mistral, whose reply follows [/TOOL_RESULTS]
            self._result_header = self._last_mark(lead) or self._header
        if not self._writes_ending:
            self._call_ending = self._first_mark(_after(text, _ARGUMENT).removeprefix(called.rstrip()))
        elif not self._ending.search(called):
            self._call_ending = self._last_mark(called) or self.ending
        return self._finds(_TOOL_CHAT, [_ARGUMENT, _LAST_REPLY], [_ASK, _RESULT])

    def _finds(self, messages: list[Message], replies: list[str], others: list[str]) -> bool:
        text = self.closed(self._try(messages), messages[-1])
        try:
            found = [text[reply.start : reply.end] for reply in self.find(text, messages)]
        except BadRecordError:
            return False
        has_replies = all(word in span for word, span in zip(replies, found, strict=True))
        return has_replies and not any(word in span for word in others for span in found)

    def _first_mark(self, text: str) -> str:
        mark = self._mark.match(text := text.strip())
        return mark[0] if mark else text.partition("\n")[0].strip()

    def _last_mark(self, text: str) -> str:
        return next(reversed([*filter(str.strip, self._mark.findall(text))]), text.strip())

    def _try(self, messages: list[Message], **options: Any) -> str:
        try:
            return self._render(messages, **options)
        except BadRecordError:
            return ""


def split_reasoning(message: Message) -> tuple[list[str], str]:
    """A reply's reasoning, from its own field or from <think> tags, and the answer that follows."""
    inline, _, answer = message["content"].rpartition("</think>")
    if not inline and "reasoning_content" not in message:
        return [], answer
    thoughts = [message.get("reasoning_content", ""), *THINK_TAGS.split(inline)]
    return [thought for thought in thoughts if thought.strip()], answer


def locate(text: str, piece: str, start: int) -> int:
    """Where `piece` ends in `text`, or -1. A template may trim it, quote it, or change its white space."""
    piece = piece.strip()
    if (found := text.find(piece, start)) >= 0:
        return found + len(piece)
    for form in (json.dumps(piece, ensure_ascii=False)[1:-1], json.dumps(piece)[1:-1]):
        if (found := text.find(form, start)) >= 0:
            return found + len(form)
    for word in piece.split():
        if (start := text.find(word, start)) < 0:
            return -1
        start += len(word)
    return start


def _after(text: str, word: str) -> str:
    return text.partition(word)[2]


def _between(text: str, first: str, second: str) -> str:
    return _after(text, first).partition(second)[0]


def _dropped(what: str) -> BadRecordError:
    return BadRecordError(
        f"the chat template would drop {what}: set model.chat_template to a template that writes it, "
        "or take it out of the data"
    )


def _unusable(cause: str) -> DataError:
    return DataError(
        f"cannot tell where the chat template puts the assistant's replies: {cause}. Set model.chat_template "
        "to a template that writes a header before each reply and an end-of-turn token after it"
    )
