r"""Finds each reply in a rendered chat, and checks on the way that the template has lost nothing.

A template is a program, and does not say where its replies are. So it is *probed*: it renders short chats
whose words are known, and what it writes around those words is noted. A real chat is then followed turn by
turn through its own rendering. The template needs no {% generation %} markers.

A worked example. The probe chat has the turns ASK, REPLY, ASK_AGAIN and LAST_REPLY. Qwen3's template renders
it in three ways, shown here with line breaks as \n and a row for each turn:

    the first turn alone       <|im_start|>user\nASK<|im_end|>\n

    with a generation prompt   <|im_start|>user\nASK<|im_end|>\n
                               <|im_start|>assistant\n

    the whole chat             <|im_start|>user\nASK<|im_end|>\n
                               <|im_start|>assistant\nREPLY<|im_end|>\n
                               <|im_start|>user\nASK_AGAIN<|im_end|>\n
                               <|im_start|>assistant\n<think>\n\n</think>\n\nLAST_REPLY<|im_end|>\n

After ASK, the second and the third both go on with `<|im_end|>\n<|im_start|>assistant\n`. The first shows
that `<|im_end|>\n` only ends the user's turn. The rest, stripped, is the header. What follows both REPLY and
LAST_REPLY, stripped, is the ending. In a real chat, a reply is then found by looking, from the end of the
turn before it, for the header, the reply's own words, and an ending.

    Term            Is                                        For Qwen3              Elsewhere
    header          what opens a reply                        <|im_start|>assistant
    result header   what opens a reply to a tool's result     the same               Mistral: [/TOOL_RESULTS]
    prefill         what the model is given after the header  \n                     DeepSeek-R1: <think>\n
    ending          what ends the chat's last reply           <|im_end|>             gpt-oss: <|return|>
    history ending  what ends an earlier reply                the same               gpt-oss: <|end|>
    call ending     what ends a reply that calls tools        the same               gpt-oss: <|call|>
    mark            any of those, but for the prefill
    tag             an added token, or a <tag> or [TAG]       <|im_start|>

A reply is learned from after its header and prefill, through its ending. For the last reply above, that is
`<think>\n\n</think>\n\nLAST_REPLY<|im_end|>`. GLM writes no ending: there the next turn's header, `<|user|>`,
serves as one.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torchft.errors import BadRecordError, DataError
from torchft.tokenizer.chat_template import Message
from torchft.tokenizer.text_encoder import any_of, common_start

Render = Callable[..., str]  # of messages, and of `prompt=True` for the generation prompt

OTHER_TEMPLATE = "set model.chat_template to a template that writes them, or take them out of the data"
TOOL_TEMPLATE = 'set model.chat_template to a template that writes tools, such as the built-in "chatml-tools"'
THINK_TAGS = re.compile(r"</?think>")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

# The probes' words, which no template writes by itself.
_SYSTEM = "Probe0Word"
_ASK = "Probe1Word"
_REPLY = "Probe2Word"
_ASK_AGAIN = "Probe3Word"
_LAST_REPLY = "Probe4Word"
_RESULT = "Probe5Word"  # a tool's result
_CALLED = "Probe6Word"  # the name of a tool that is called
_ARGUMENT = "Probe7Word"  # and the call's argument
_OFFERED = "Probe8Word"  # the name of a tool that is offered
_THOUGHT = "Probe9Word"

_CHAT: list[Message] = [
    {"role": "user", "content": _ASK},
    {"role": "assistant", "content": _REPLY},
    {"role": "user", "content": _ASK_AGAIN},
    {"role": "assistant", "content": _LAST_REPLY},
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
    """The place of one reply in a rendered chat, as offsets of characters."""

    header_end: int
    start: int  # the first character to learn, which is after the prefill
    end: int  # after its ending
    has_reasoning: bool  # False if the template has dropped some of the reply's reasoning
    stops: bool = True  # False if it has a history ending at which generation would go on

    @classmethod
    def covering(cls, start: int, end: int) -> "Reply":
        """Return the place of a reply that was appended as it is, and not written by the template."""
        return cls(header_end=start, start=start, end=end, has_reasoning=True)


class ReplyFinder:
    """What probing has shown of one template, with given arguments, and with or without tools.

    Making one runs the probes, and raises a DataError if the template's replies cannot be found. The module's
    docstring defines the terms. `added_tokens` are the spellings of the tokenizer's added tokens, and
    `other_stops` those of the tokens at which the model's own files say that generation stops.
    """

    def __init__(self, render: Render, added_tokens: list[str], other_stops: Sequence[str] = ()) -> None:
        """Render sample chats (probes) with a template, and note how it opens and ends the replies.

        That is what later locates the replies of a real chat, for the loss mask. The probes also show whether
        the template writes system turns, tools, calls and reasoning at all.
        """
        self._render = render
        self._other_stops = other_stops
        added = re.compile(any_of(added_tokens))
        self._tag = re.compile(rf"{added.pattern}|<[^<>\s]+>|\[[A-Z_/]+\]")
        try:
            text = render(_CHAT)
            asked = render(_CHAT[:1])
            prompt = render(_CHAT[:1], prompt=True)
        except BadRecordError as error:
            raise _unusable(f"given a plain one of four turns, {error}") from None
        self._learn_header(_after(prompt, _ASK), _between(text, _ASK, _REPLY), _after(asked, _ASK))
        self._learn_endings(_after(text, _LAST_REPLY), _between(text, _REPLY, _ASK_AGAIN))
        self._result_header = self._header  # this and the next, until the probe with a call shows otherwise
        self._call_ending = self.ending
        self._any_ending = self._pattern_of_endings()
        if not self._finds(_CHAT, [_REPLY, _LAST_REPLY], [_ASK, _ASK_AGAIN]):
            raise _unusable("it does not open and end each reply in the same way")

        # What the template writes at all. A chat that has anything else is refused.
        with_system = self._probe([{"role": "system", "content": _SYSTEM}, *_CHAT[:3]], prompt=True)
        self.writes_system = _SYSTEM in with_system
        self.writes_tools = _OFFERED in prompt
        self.result_tags: tuple[str, str] | None = None  # what it puts around a tool's result
        self.writes_calls = self._learn_calls()
        thinking = dict.fromkeys(REASONING_KEYS, _THOUGHT)
        replies = [self._probe([_CHAT[0], reply | thinking]) for reply in (_CHAT[1], _TOOL_CHAT[1])]
        self.writes_reasoning = any(_THOUGHT in reply for reply in replies)

        # What only the template may write. Some tokenizers do not call the tokens between turns special.
        between = _between(text, _REPLY, _ASK_AGAIN) + _after(asked, _ASK) + self._header + self.ending
        self.marks = [self._header, self._result_header, self._call_ending, self.ending, self._history_ending]
        self.marks += filter(str.strip, added.findall(between))

        # What tells text that this template has rendered already: see rendered.py.
        self.sample = text
        self.headers = [self._header, self._result_header]
        self.markers = set(filter(str.strip, self._tag.findall(THINK_TAGS.sub("", text + with_system))))
        # What it writes between the generation prompt and a reply's first word, such as Llama 2's space.
        up_to_reply = self._probe(_CHAT[:2]).partition(_REPLY)[0]
        self._before_reply = up_to_reply.removeprefix(prompt) if up_to_reply.startswith(prompt) else ""

    @property
    def stop_tokens(self) -> list[str]:
        """The tags at which generation stops: the last of the ending, and the last of the call ending."""
        return [self._last_tag(self.ending), self._last_tag(self._call_ending)]

    def find(self, text: str, messages: list[Message]) -> list[Reply]:
        """Return the place of each reply in `text`, which is the rendering of `messages`.

        Raises a BadRecordError if a turn is missing there. System turns, which a template may move, are not
        looked for.
        """
        replies = []
        position = 0  # the end of the last turn that was found
        previous = ""  # that turn's role
        for number, message in enumerate(messages, 1):
            role = message["role"]
            if role == "assistant":
                replies.append(self._find_reply(text, position, message, previous, number))
                position = replies[-1].end
            elif role != "system":
                found = -1
                if role == previous == "tool" and self._result_header != self._header:
                    # Each result ends in that mark, and this one's text may occur in the one before.
                    mark = text.find(self._result_header, position)
                    found = locate(text, message["content"], mark + 1 if mark >= 0 else len(text))
                position = found if found >= 0 else locate(text, message["content"], position)
                if position < 0:
                    raise _dropped(f"turn {number}, from the {role}, or a part of it")
            previous = role
        return replies

    def closed(self, text: str, last: Message) -> str:
        """Return a whole chat's text, with an ending after its last reply if the template writes none (GLM).

        `last` is the chat's last message.
        """
        if self._writes_ending or last["role"] != "assistant":
            return text
        return text.rstrip() + (self._call_ending if "tool_calls" in last else self.ending)

    def ending_at(self, text: str, reply: Reply) -> str:
        """Return the ending that a reply has in `text`, which may be any of the template's endings."""
        return max((mark for mark in self.marks if text.endswith(mark, 0, reply.end)), key=len, default="")

    def prefill_of(self, prompt: str, previous: str) -> str:
        """Return what a generation prompt has after its header. `previous` is the last turn's role."""
        return prompt.rpartition(self._result_header if previous == "tool" else self._header)[2]

    def with_start_of_reply(self, prompt: str, start: str) -> str:
        """Return a generation prompt followed by a reply's first words, for the model to go on from."""
        if "<think>" not in start:
            return prompt + self._before_reply + start
        # The reply opens its own reasoning, which takes the place of what the template would open.
        before, header, prefill = prompt.rpartition(self._header)
        return before + header + (prefill + self._before_reply).partition("<think>")[0] + start

    def _find_reply(self, text: str, position: int, message: Message, previous: str, number: int) -> Reply:
        """Find one reply in `text` from `position` on: its header, its reasoning, its words, its ending.

        `previous` is the role of the turn before it, and `number` counts the turns from 1, for errors. The
        header opens an assistant's turn. The prefill is what the template adds after that, which is not
        learned.
        """
        header = self._result_header if previous == "tool" else self._header
        header_end = text.find(header, position) + len(header)
        if header_end < len(header) + position:
            raise BadRecordError(
                f"the chat template writes no header before turn {number}, so that there is no telling which "
                "tokens are whose: make the user and the assistant take turns"
            )
        prefill = next(each for each in self._prefills if text.startswith(each, header_end))
        thoughts, answer = split_reasoning(message)
        reasoning_end = self._end_of_reasoning(text, thoughts, header_end)
        position = max(reasoning_end, header_end)

        calls = message.get("tool_calls", ())
        for words in [call["function"]["name"] for call in calls] if calls else [answer]:
            position = locate(text, words, position)
            if position < 0:
                raise _dropped(
                    f"some of the tool calls of turn {number}" if calls else f"turn {number}, or a part of it"
                )
        endings = self._any_ending
        if calls and self._call_ending != self.ending:
            endings = re.compile(re.escape(self._call_ending))
        ending = endings.search(text, position)
        if ending is None:
            if calls:  # the last one's name was found in a later turn
                raise _dropped(f"some of the tool calls of turn {number}")
            raise BadRecordError(f"the chat template writes no end-of-turn token after turn {number}")
        if calls and locate(text[: ending.end()], answer, header_end) < 0:
            raise _dropped(f"the text beside the tool calls of turn {number}")
        return Reply(
            header_end,
            start=header_end + len(prefill),
            end=ending.end(),
            has_reasoning=reasoning_end >= 0,
            stops=ending[0] != self._history_ending or self._has_stop_token(ending[0]),
        )

    def _has_stop_token(self, ending: str) -> bool:
        """Return whether generation would stop somewhere in an ending."""
        return any(token in ending for token in (*self.stop_tokens, *self._other_stops))

    def _end_of_reasoning(self, text: str, thoughts: list[str], position: int) -> int:
        """Return where the `thoughts` of a reply at `position` end, or -1 if the template has dropped one."""
        if thoughts:
            text = text[: self._latest_end(text, position)]  # a later turn may have the same words
        for thought in thoughts:
            position = locate(text, thought, position)
            if position < 0:
                break
        return position

    def _latest_end(self, text: str, position: int) -> int:
        """Return the place in `text` past which the reply at `position` cannot go on.

        That is the next ending of any kind, but for a history ending that a header follows at once: gpt-oss
        writes reasoning as a message of its own, so those two also stand inside a reply.
        """
        last_endings = self.ending, self._call_ending
        endings = re.compile(any_of(filter(None, [*last_endings, self._history_ending])))
        for ending in endings.finditer(text, position):
            if ending[0] in last_endings or not text.startswith(self._header, ending.end()):
                return ending.end()
        return len(text)

    def _learn_header(self, in_prompt: str, in_history: str, alone: str) -> None:
        """Work out the header and the prefill from what follows the user's words in three renderings.

        Those are a generation prompt, a chat up to an earlier reply's first word, and the user's turn alone.
        The header opens a reply, as `<|im_start|>assistant` does. The prefill is what the template writes
        between that and the reply's own words.
        """
        shared = common_start(in_prompt, in_history)
        before_think = THINK_TAGS.split(shared)[0]  # what follows depends on the reply's reasoning
        user_ending = common_start(before_think, alone)
        # Mistral has no header: its replies follow the end of the user's turn.
        self._header = before_think.removeprefix(user_ending).strip() or before_think.strip()
        if not self._header:
            raise _unusable("it writes nothing before a reply")
        # The longest first: an earlier reply may have only a part of the generation prompt's prefill.
        self._prefills = [text.rpartition(self._header)[2] for text in (in_prompt, shared, before_think)]
        self._prefills.append("")
        self.opens_reasoning = self._prefills[0].rstrip().endswith("<think>")

    def _learn_endings(self, last: str, history: str) -> None:
        """Work out the ending and the history ending from what follows the words of two replies.

        `last` follows the chat's last reply, and `history` an earlier one, up to the user's next words. An
        ending closes a reply, as `<|im_end|>` does. Some templates close the last reply (the ending) and
        earlier ones (the history ending) differently.
        """
        self._writes_ending = bool(last.strip())
        self._history_ending = self._first_tag(history)
        # Some templates write a reply's header at the end of every chat.
        if self._header in last and (before := self._tag.search(last.strip())):
            last = before[0]
        self.ending = common_start(last, history).strip() or self._first_tag(last) or self._history_ending
        if self.ending.startswith(self._history_ending):
            self._history_ending = self.ending
        if not (self._writes_ending or self._tag.fullmatch(self.ending)):
            raise _unusable("it writes nothing after a reply")

    def _pattern_of_endings(self) -> re.Pattern[str]:
        """Return a pattern that matches whatever can end a reply that calls no tool."""
        endings = [self.ending, self._history_ending]
        if not self._writes_ending:  # then whichever header comes next is the ending
            for role in "system", "tool":
                text = self._probe([*_CHAT[:2], {"role": role, "content": _ASK_AGAIN}])
                endings.append(self._first_tag(_between(text, _REPLY, _ASK_AGAIN)))
        return re.compile(any_of(filter(None, endings)))

    def _learn_calls(self) -> bool:
        """Render a sample chat with a tool call, to learn how the template writes calls and their results.

        It notes what opens a reply to a result (the result header), what ends a reply that calls (the call
        ending), and a result's tags. Returns whether the template writes calls and results, and the replies
        among them can be found.
        """
        text = self._probe(_TOOL_CHAT)
        if _ARGUMENT not in text or _RESULT not in text:
            return False
        if tags := _TAGGED_RESULT.search(text):
            self.result_tags = tags["opening"], tags["closing"]
        prompt = self._probe(_TOOL_CHAT[:3], prompt=True)
        after_result = common_start(_after(prompt, _RESULT), _after(text, _RESULT))
        if self._header not in after_result:  # as Mistral, whose reply follows [/TOOL_RESULTS]
            self._result_header = self._last_tag(after_result) or self._header
        after_call = _after(self._probe(_TOOL_CHAT[:2]), _ARGUMENT)  # where the chat ends with the call
        if not self._writes_ending:
            self._call_ending = self._first_tag(_after(text, _ARGUMENT).removeprefix(after_call.rstrip()))
        elif not self._any_ending.search(after_call):
            self._call_ending = self._last_tag(after_call) or self.ending
        return self._finds(_TOOL_CHAT, [_ARGUMENT, _LAST_REPLY], [_ASK, _RESULT])

    def _finds(self, messages: list[Message], replies: list[str], others: list[str]) -> bool:
        """Return whether `find` locates the replies rightly in a sample chat whose words are known.

        Each reply must hold its word of `replies`, and no word of `others`.
        """
        text = self.closed(self._probe(messages), messages[-1])
        try:
            found = [text[reply.start : reply.end] for reply in self.find(text, messages)]
        except BadRecordError:
            return False
        has_replies = all(word in span for word, span in zip(replies, found, strict=True))
        return has_replies and not any(word in span for word in others for span in found)

    def _first_tag(self, text: str) -> str:
        """Return the tag with which `text` starts, or if there is none, its first line."""
        text = text.strip()
        tag = self._tag.match(text)
        return tag[0] if tag else text.partition("\n")[0].strip()

    def _last_tag(self, text: str) -> str:
        """Return the last tag in `text`, or if there is none, all of it, stripped."""
        tags = [tag for tag in self._tag.findall(text) if tag.strip()]
        return tags[-1] if tags else text.strip()

    def _probe(self, messages: list[Message], **options: Any) -> str:
        """Render a probe chat. One that the template refuses gives an empty text."""
        try:
            return self._render(messages, **options)
        except BadRecordError:
            return ""


def split_reasoning(message: Message) -> tuple[list[str], str]:
    """Return a reply's pieces of reasoning, from its own field or from <think> tags, and its answer."""
    inline, _, answer = message["content"].rpartition("</think>")
    if not inline and "reasoning_content" not in message:
        return [], answer
    thoughts = [message.get("reasoning_content", ""), *THINK_TAGS.split(inline)]
    return [thought for thought in thoughts if thought.strip()], answer


def locate(text: str, piece: str, start: int) -> int:
    """Return where `piece` ends in `text`, looking from `start` on, or -1 if it is not there.

    A template may have trimmed the piece, quoted it as JSON, or changed the white space inside it.
    """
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
    """Return what follows the first `word` in `text`, or an empty text if it is not there."""
    return text.partition(word)[2]


def _between(text: str, first: str, second: str) -> str:
    """Return the part of `text` after the word `first`, up to the next word `second`."""
    return _after(text, first).partition(second)[0]


def _dropped(what: str) -> BadRecordError:
    """Return the error for a record of which the template does not write `what`."""
    return BadRecordError(
        f"the chat template would drop {what}: set model.chat_template to a template that writes it, "
        "or take it out of the data"
    )


def _unusable(cause: str) -> DataError:
    """Return the error for a template in which replies cannot be found."""
    return DataError(
        f"cannot tell where the chat template puts the assistant's replies: {cause}. Set model.chat_template "
        "to a template that writes a header before each reply and an end-of-turn token after it"
    )
