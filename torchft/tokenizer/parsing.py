"""Parses the ids of a reply into an assistant's message: its reasoning, its text and its tool calls.

A template writes calls, and does not say how to read them. So it is probed: it renders a call whose name and
arguments are known, and the first form of call_forms.py that reads that call back is taken for the model's.
The known forms are tried first, since they also take the other spellings that their models use. Then comes
the form that the tokenizer's `response_template` declares, and last JSON between the tags that the probe has.
"""

import itertools
import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from torchft.errors import DataError
from torchft.tokenizer.call_forms import (
    HERMES,
    KNOWN_FORMS,
    Call,
    CallForm,
    Schemas,
    as_call,
    declared_form,
    json_between,
)
from torchft.tokenizer.call_values import Cursor
from torchft.tokenizer.chat_rendering import ChatRenderer
from torchft.tokenizer.chat_template import Message
from torchft.tokenizer.messages import Conversation, read_tools, read_turns
from torchft.tokenizer.reasoning import Reasoning, split_off_reasoning
from torchft.tokenizer.reply_spans import PROBE_TOOLS, TOOL_TEMPLATE
from torchft.tokenizer.text_encoder import any_of
from torchft.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# While a reply is parsed, this character breaks a special token's spelling that ordinary tokens have made.
# Unicode sets it aside for such use inside a program.
_BREAK = "\ufdd0"
_PROMPT_END_TOKENS = 40  # enough for a tag that opens reasoning, even at a token a byte

# The text tells the notations that escape from those that do not.
_PROBE_CALL = as_call("Probe6Word", {"a": 'it\'s "x"\n\\n', "b": [1, {"c": True}]})
_PROBE_CHAT: list[Message] = [
    {"role": "user", "content": "Probe1Word"},
    {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]},
    {"role": "tool", "name": "Probe6Word", "content": "Probe5Word"},
]


class ReplyParser:
    """A `ReplyParser` parses the replies of one tokenizer's model. `stop_ids` are the tokens that end one."""

    def __init__(self, tokenizer: Tokenizer, renderer: ChatRenderer, stop_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._renderer = renderer
        self._stop_ids = set(stop_ids)
        added = tokenizer.backend.get_added_tokens_decoder()
        self._special_ids = {id_ for id_, token in added.items() if token.special}
        specials = any_of(token.content for token in tokenizer.specials)
        self._start_of_special = re.compile(f"(?={specials}).", re.DOTALL)
        endings = any_of(token for finder in renderer.usual_finders for token in finder.stop_tokens)
        self._ending = re.compile(rf"(?:{endings})\s*\Z")
        self._has_warned = False

    def parse(self, ids: Sequence[int], tools: Any, prompt: Sequence[int] | None) -> Message:
        """Return the message that a reply's `ids` spell. See `Chat.parse`."""
        if tools and self._form is None and not self._has_warned:
            logger.warning(f"tool calls stay in the replies' text: {self._unreadable()}")
            self._has_warned = True
        reasoning, rest = self.split_off_reasoning(self.text_of(ids), self._end_of(prompt))
        text, calls, malformed = _read_calls(self._form or HERMES, rest, _schemas_of(tools))
        parts = {
            "reasoning_content": reasoning and reasoning.text,
            "tool_calls": calls,
            "malformed_calls": malformed,
        }
        message = {"role": "assistant", "content": text} | {key: part for key, part in parts.items() if part}
        return _without_breaks(message)

    def check_reads_calls(self) -> None:
        """Raise a DataError if the template writes tool calls in a form that cannot be read."""
        if self._form is None:
            raise DataError(self._unreadable())

    def text_of(self, ids: Sequence[int]) -> str:
        """Decode a reply without its ending, and break the special tokens that it only spells as text."""
        ids = [int(id_) for id_ in ids]
        if ids and ids[-1] in self._stop_ids:
            ids.pop()
        decode = self._tokenizer.decode
        pieces = []
        before: list[int] = []  # without the token before it, a piece could lose its leading space
        for is_special, group in itertools.groupby(ids, self._special_ids.__contains__):
            run = list(group)
            piece = decode(before + run).removeprefix(decode(before))
            pieces.append(piece if is_special else self._start_of_special.sub(rf"\g<0>{_BREAK}", piece))
            before = run[-1:]
        return self._ending.sub("", "".join(pieces))  # an ending may be plain text, or have a line break

    def split_off_reasoning(self, reply: str, prompt: str) -> tuple[Reasoning | None, str]:
        """Return the reasoning of a reply to `prompt`, or None if it has none, and the rest of the reply."""
        call = re.search((self._form or HERMES).opening, reply)
        return split_off_reasoning(reply, prompt, call.start() if call else None)

    def _unreadable(self) -> str:
        """Return the message for a template whose calls are in no known form."""
        return (
            f"the chat template writes a call as {self._probe_reply!r}, which torchft cannot parse: "
            f"{TOOL_TEMPLATE}"
        )

    def _end_of(self, prompt: Sequence[int] | None) -> str:
        """Return the text with which a prompt ends. For None, that is the template's usual prompt."""
        return self._usual_prompt if prompt is None else self._tokenizer.decode(prompt[-_PROMPT_END_TOKENS:])

    @cached_property
    def _usual_prompt(self) -> str:
        """The prompt for a user's turn, or an empty text if the template cannot write one."""
        try:
            return self._renderer.render_prompt(Conversation(read_turns(_PROBE_CHAT[:1])), set())[0]
        except DataError:
            return ""

    @cached_property
    def _probe_reply(self) -> str | None:
        """The probe's call as the template writes it, or None if the template writes no calls."""
        for tools in PROBE_TOOLS, None:  # some templates leave it to the system text to list the tools
            chat = Conversation(read_turns(_PROBE_CHAT), tools)
            with suppress(DataError):
                finder = self._renderer.finder_for(chat)
                text, [reply] = self._renderer.render_prompt(chat, set())
                written = text[reply.header_end : reply.end].removesuffix(finder.ending_at(text, reply))
                _, call = split_off_reasoning(written)
                return call.strip()
        return None

    @cached_property
    def _form(self) -> CallForm | None:
        """The form of the template's calls, or None if it is unknown.

        Where the template writes no calls, data spells them in the text, and most does so as Hermes does.
        """
        written = self._probe_reply
        if written is None:
            return HERMES
        forms = list(KNOWN_FORMS)
        if declared := declared_form(self._tokenizer.response_template):
            forms.append(declared)
        if tags := re.fullmatch(r"([^{]+?)\s*\{.*\}\s*([^}]*)", written, re.DOTALL):
            forms.append(json_between(*tags.groups()))
        for form in forms:
            text, calls, _ = _read_calls(form, written, {})
            if not text and [call["function"] for call in calls] == [_PROBE_CALL["function"]]:
                return form
        return None


def _read_calls(
    form: CallForm, reply: str, schemas: Mapping[str, Schemas]
) -> tuple[str, list[Call], list[dict[str, str]]]:
    """Split a reply, after its reasoning, into its text, its calls and its malformed calls.

    A malformed call also stays in the text, so that a history which is rendered again still shows it.
    """
    openings = re.compile(form.opening)
    texts = []
    calls: list[Call] = []
    malformed = []
    position = 0
    while position < len(reply) and (opening := openings.search(reply, position)):
        texts.append(reply[position : opening.start()])
        cursor = Cursor(reply, opening.end())
        try:
            found = form.read_calls(cursor, schemas)
            # An escape can spell half of a character, and an exponent infinity. JSON files hold neither.
            json.dumps(found, ensure_ascii=False, allow_nan=False).encode()
            calls += _without_breaks(found)
            position = cursor.position
        except (ValueError, RecursionError) as error:
            position = _end_of_malformed(form, reply, opening.end())
            texts.append(reply[opening.start() : position])
            malformed.append({"text": texts[-1].strip(), "error": str(error)})
    texts.append(reply[position:])
    return re.sub(form.framing, "", "".join(texts)).strip(), calls, malformed


def _end_of_malformed(form: CallForm, reply: str, start: int) -> int:
    """Return where a malformed call ends: with its closing, at the next opening, or with the reply."""
    next_opening = re.compile(form.opening).search(reply, start + 1)
    end = next_opening.start() if next_opening else len(reply)
    closings = list(re.compile(form.closing).finditer(reply, start, end))
    return closings[-1].end() if closings else end


def _schemas_of(tools: Any) -> dict[str, Schemas]:
    """Return the JSON schemas of each tool's parameters, by the tool's name and then the parameter's."""
    schemas: dict[str, Schemas] = {}
    for tool in read_tools(tools) or []:
        match tool["function"].get("parameters"):
            case {"properties": dict(properties)} | dict(properties):  # xLAM's has the properties alone
                schemas[tool["function"]["name"]] = properties
    return schemas


def _without_breaks(value: Any) -> Any:
    """Return a text, list or dict without the breaks that `ReplyParser.text_of` has put in."""
    if isinstance(value, dict):
        return {_without_breaks(key): _without_breaks(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_breaks(item) for item in value]
    return value.replace(_BREAK, "") if isinstance(value, str) else value
