"""Learns how a template opens and ends a reply, by rendering conversations whose words are known.

Replies are then found in a conversation's one full rendering. That holds where a template trims a reply
or writes it differently once it is history, and where the prompt has the same words.
"""

import re
from contextlib import suppress

from torchft.data.bad_record import BadRecordError
from torchft.data.speller import Span, any_of, common_start
from torchft.data.template import Message, Template
from torchft.errors import DataError

_SYSTEM, _ASK, _REPLY, _ASK_AGAIN, _LAST_REPLY, _RESULT, _CALLED, _OFFERED = (
    f"Probe{n}Word" for n in range(8)
)
_CHAT: list[Message] = [
    {"role": "user", "content": _ASK},
    {"role": "assistant", "content": _REPLY},
    {"role": "user", "content": _ASK_AGAIN},
    {"role": "assistant", "content": _LAST_REPLY},
]
_CALL = {"id": "123456789", "type": "function", "function": {"name": _CALLED, "arguments": {"a": "b"}}}
_TOOL_CHAT: list[Message] = [
    _CHAT[0],
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "name": _CALLED, "tool_call_id": "123456789", "content": _RESULT},
    _CHAT[3],
]
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "c"}}}
_TOOLS = [{"type": "function", "function": {"name": _OFFERED, "description": "d", "parameters": _PARAMETERS}}]


class Turns:
    def __init__(self, template: Template, added_tokens: list[str]) -> None:
        self._template = template
        self._added = re.compile(any_of(added_tokens))
        try:
            text = template.render(_CHAT)
            prompt = _after(template.render(_CHAT[:1], prompt=True), _ASK)
            asked = template.render(_CHAT[:1])
        except BadRecordError as error:
            raise _unusable(f"given a plain one of four turns, {error}") from None
        lead = common_start(prompt, _after(text, _ASK).partition(_REPLY)[0])
        # Mistral has no header: its replies follow the end of the user's turn.
        header = lead.removeprefix(_after(asked, _ASK)).strip() or lead.strip()
        self.ending = self._first_mark(_after(text, _LAST_REPLY))
        if not header or not self.ending:
            raise _unusable(f"it writes nothing {'after' if header else 'before'} a reply")
        self._headers = [header]
        # What generation starts from is given to the model, and so not learned.
        self._given = [prompt.rpartition(header)[2], lead.rpartition(header)[2], ""]
        self._compile()
        if not self._finds(text, [_REPLY, _LAST_REPLY], [_ASK, _ASK_AGAIN]):
            raise _unusable("it does not open and end each reply in the same way")
        self.writes_system = _SYSTEM in self._try([{"role": "system", "content": _SYSTEM}, *_CHAT[:3]])
        self.writes_tools = _OFFERED in self._try(_CHAT[:3], _TOOLS)
        self.writes_calls = self._learn_calls()
        # What only the template may write. Some tokenizers do not call the tokens around a turn special.
        self.marks = [*self._headers, self.ending, *filter(str.strip, self._added.findall(asked))]

    def find(self, text: str) -> list[Span]:
        """Each reply with its ending."""
        spans, position = [], 0
        while opening := self._opening.search(text, position):
            end = text.find(self.ending, opening.end())
            if end < 0:
                break
            position = end + len(self.ending)
            spans.append((opening.end(), position))
        return spans

    def _compile(self) -> None:
        self._opening = re.compile(f"(?:{any_of(self._headers)})(?:{any_of(self._given)})")

    def _first_mark(self, text: str) -> str:
        text = text.strip()
        token = self._added.match(text)
        return token[0] if token else text.partition("\n")[0].strip()

    def _learn_calls(self) -> bool:
        text = self._try(_TOOL_CHAT, _TOOLS)
        lead = _after(text, _RESULT).partition(_LAST_REPLY)[0]
        if self._headers[0] not in lead and (tokens := self._added.findall(lead.strip())):
            self._headers.append(tokens[-1])  # as Mistral's [/TOOL_RESULTS]
            self._compile()
        return self._finds(text, [_CALLED, _LAST_REPLY], [_ASK, _RESULT])

    def _finds(self, text: str, replies: list[str], others: list[str]) -> bool:
        found = [text[start:end] for start, end in self.find(text)]
        return (
            len(found) == len(replies)
            and all(reply in span for reply, span in zip(replies, found, strict=True))
            and all(word in text and word not in "".join(found) for word in others)
        )

    def _try(self, messages: list[Message], tools: list | None = None) -> str:
        with suppress(BadRecordError):
            return self._template.render(messages, tools)
        return ""


def _after(text: str, word: str) -> str:
    return text.partition(word)[2]


def _unusable(cause: str) -> DataError:
    return DataError(
        f"cannot tell where the chat template puts the assistant's replies: {cause}. Set model.chat_template "
        "to a template that writes a header before each reply and an end-of-turn token after it"
    )
