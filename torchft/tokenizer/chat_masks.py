"""Conversations and plain text as token ids, with the mask of the tokens that the loss covers."""

import difflib
import itertools
import json
import re
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from torchft.errors import BadRecordError, DataError
from torchft.tokenizer.chat_template import ChatTemplate, Message
from torchft.tokenizer.messages import Conversation, Turn, read_turns
from torchft.tokenizer.rendered import Markers, unwrapped_results, without_listed_tools
from torchft.tokenizer.reply_spans import (
    OTHER_TEMPLATE,
    PROBE_TOOLS,
    REASONING_KEYS,
    THINK_TAGS,
    Render,
    Reply,
    ReplyFinder,
    locate,
    split_reasoning,
)
from torchft.tokenizer.text_encoder import Span, TextEncoder
from torchft.tokenizer.tokenizer import Tokenizer

UNREAD = "unread:"  # a note on a key that nothing read starts with this
_THINK_SWITCH = re.compile("/(no_)?think")  # SmolLM3's template takes it out of the system turn

_Rendering = tuple[str, list[Reply]]  # a chat's text, and the place of each reply in it


class Encoded(NamedTuple):
    ids: array
    mask: bytearray  # 1 where the loss covers the token
    notes: set[str]  # what the user should be told of, as keys of COUNTS in data/examples.py


class Chat:
    """Renders and tokenizes records. `special_tokens` is data.special_tokens."""

    def __init__(self, tokenizer: Tokenizer, date: str | None, special_tokens: str = "auto") -> None:
        self._tokenizer, self._special_tokens = tokenizer, special_tokens
        self._parse = special_tokens == "parse"
        self._templates = {
            name: ChatTemplate(source, tokenizer.template_tokens | tokenizer.template_args, date)
            for name, source in tokenizer.templates.items()
        }
        self.template_words = set[str]().union(*(template.words for template in self._templates.values()))
        self._finder = lru_cache(maxsize=64)(self._make_finder)

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end a turn, and EOS."""
        ends = [
            self._tokenizer.backend.token_to_id(end)
            for each in self._usual_finders
            for end in each.stop_tokens
        ]
        return [id_ for id_ in dict.fromkeys([*ends, self._tokenizer.eos_id]) if id_ is not None]

    def encode_prompt(self, prompt: Conversation | Sequence[Message] | str) -> tuple[list[int], set[str]]:
        """The ids and notes of a text, or of a chat up to where the model is to go on.

        If the chat's last turn is the assistant's, the model goes on from its words.
        """
        if not isinstance(prompt, Conversation | str):
            prompt = Conversation(read_turns(list(prompt)))
        if isinstance(prompt, Conversation) and not self._templates:
            if prompt.tools or any(turn.message["role"] == "system" for turn in prompt.turns):
                raise BadRecordError(
                    f"the tokenizer has no chat template to write a system text or tools: {OTHER_TEMPLATE}"
                )
            prompt = "".join(turn.message["content"] for turn in prompt.turns)
        if isinstance(prompt, str):
            ids, _, notes = _encode(self._plain_encoder, self._plain_escape([(prompt, False)])(prompt), [])
            return [*(id_ for id_ in self._tokenizer.start_ids if id_ not in ids[:1]), *ids], notes
        notes = set[str]()
        if rendered := self._rendered_prompt(prompt):
            text, replies = rendered
            text += "".join(self._words_of(turn) for turn in replies)
        else:
            text, _ = self._render_prompt(self._without_repeats(prompt), notes)
        encoded = _encode(self._chat_encoder, text, [])
        return encoded.ids.tolist(), notes | encoded.notes

    def encode_conversation(
        self, chat: Conversation, train_on: str, most_tokens: int | None = None
    ) -> Encoded:
        """A chat's ids and mask. Of one with more than `most_tokens`, only some more are tokenized."""
        notes = set[str]()
        if rendered := self._rendered_prompt(chat):
            (text, turns), replies = rendered, list[Reply]()
            text = self._append_replies(text, turns, replies, self._finder_for(chat))
        else:
            chat = self._without_repeats(chat)
            turns, finder = chat.turns, self._finder_for(chat)
            end = _end_of_open_prompt(turns)
            if end is None:
                text, replies = self._render(chat, _render_chat, finder, notes)
            else:
                text, replies = self._render_prompt(replace(chat, turns=turns[:end]), notes)
                text = self._append_replies(text, turns[end:], replies, finder)
        if any(
            turn.is_reply and not (turn.message["content"] or "tool_calls" in turn.message) for turn in turns
        ):
            notes.add("empty_reply")
        if not all(reply.has_reasoning for reply in replies):
            notes.add("abridged")
        spans = self._learned_spans(text, turns, replies, train_on)
        encoded = _encode(self._chat_encoder, text, spans, most_tokens)
        encoded.notes.update(notes)
        return encoded

    def encode_plain(self, parts: Sequence[tuple[str, bool]], most_tokens: int | None = None) -> Encoded:
        """BOS if the tokenizer adds one, the texts, and EOS. Each text says whether the loss covers it."""
        encoder, eos = self._plain_encoder, self._tokenizer.eos_id
        if eos is None:
            raise DataError("the tokenizer has no EOS token to end a text: set eos_token in its config file")
        whole = "".join(text for text, _ in parts)
        escape = self._plain_escape(parts)
        text = escape(whole)
        # From the end, so that a spelling across a seam counts for the part that it starts in.
        starts = [0, *itertools.accumulate(len(part) for part, _ in parts)]
        edges = [0, *(len(text) - len(escape(whole[start:])) for start in starts[1:])]
        spans = [span for span, (_, learned) in zip(itertools.pairwise(edges), parts, strict=True) if learned]
        ids, mask, notes = _encode(encoder, text, spans, most_tokens)
        # A text that was rendered already has its own.
        start = array("I", [id_ for id_ in self._tokenizer.start_ids if id_ not in ids[:1]])
        trimmed = whole.rstrip()
        tail = ids[-2 - len(whole) + len(trimmed) :]  # each space at the end may be a token
        if not (eos in tail and trimmed.endswith(self._tokenizer.named_tokens["eos_token"])):
            ids.append(eos)
            mask.append(parts[-1][1])
        notes.update([] if parts[-1][0] else ["empty_reply"])
        return Encoded(start + ids, bytearray(len(start)) + mask, notes)

    def _plain_escape(self, parts: Sequence[tuple[str, bool]]) -> Callable[[str], str]:
        """How to prepare a plain text for its encoder: one that is rendered already keeps its markers."""
        is_rendered = self._special_tokens == "auto" and self._markers.is_rendered_text(parts)
        return self._plain_encoder.keep if is_rendered else self._plain_encoder.escape

    def _rendered_prompt(self, chat: Conversation) -> tuple[str, list[Turn]] | None:
        """If a chat's prompt is rendered already: its text, ready to encode, and the replies after it."""
        if self._special_tokens == "text" or not self._usual_finders:
            return None
        if not (found := self._markers.rendered_prompt(chat)):
            return None
        prompt, replies = found
        bos = self._tokenizer.named_tokens.get("bos_token", "")
        if self._usual_finders[0].sample.startswith(bos) and not prompt.startswith(bos):
            prompt = bos + prompt  # people take it off for trainers that add it again
        return self._chat_encoder.keep(prompt), [self._markers.without_own_ending(turn) for turn in replies]

    def _without_repeats(self, chat: Conversation) -> Conversation:
        """A chat without what it holds of its own rendering, which the template would write once more."""
        chat = without_listed_tools(chat)
        turns = chat.turns
        if self._special_tokens != "text":
            turns = [self._markers.without_own_ending(turn) for turn in turns]
        if any(turn.message["role"] == "tool" for turn in turns) and (finder := self._any_finder_for(chat)):
            turns = [each for turn in turns for each in unwrapped_results(turn, finder.result_tags)]
        return Conversation(turns, chat.tools, chat.template_args)

    def _render_prompt(self, chat: Conversation, notes: set[str]) -> tuple[str, list[Reply]]:
        """A chat's text up to where the model goes on, and the replies in it."""
        finder, last = self._any_finder_for(chat), chat.turns[-1]
        if not last.is_reply or "tool_calls" in last.message:
            return self._render(chat, _render_generation_prompt, finder, notes)
        if len(chat.turns) == 1:
            raise BadRecordError("it has a reply and no prompt")
        before = replace(chat, turns=chat.turns[:-1])
        prompt, replies = self._render(before, _render_generation_prompt, finder, notes)
        start = self._words_of(last)
        text = finder.with_start_of_reply(prompt, start) if finder and start else prompt + start
        return text, [*replies, Reply(len(text) - len(start), len(text) - len(start), len(text), True)]

    def _append_replies(self, text: str, turns: list[Turn], replies: list[Reply], finder: ReplyFinder) -> str:
        """`text`, which ends inside a reply, then the words of `turns` and the end of the turn.

        The place of each turn's words is appended to `replies`.
        """
        for turn in turns:
            start = len(text)
            text += self._words_of(turn) + (finder.ending if turn is turns[-1] else "")
            replies.append(Reply(start, start, len(text), True))
        return text

    def _words_of(self, reply: Turn) -> str:
        """The escaped text of a reply that is put straight after a prompt, and not through the template."""
        if not reply.is_reply or reply.message.keys() & {"tool_calls", "reasoning_content"}:
            raise _only_text_can_go_on()
        return self._escape_reply(reply.message["content"])

    def _render(
        self,
        chat: Conversation,
        write: Callable[..., _Rendering],
        finder: ReplyFinder | None,
        notes: set[str],
    ) -> _Rendering:
        """Render a chat with `write`, and refuse it if the template loses a part of it.

        Training, generation and scoring all come through here, so that one rule holds for them.
        """
        escape, template = self._chat_encoder.escape, self._template(has_tools=bool(chat.tools))
        tools, messages = escape(chat.tools), [self._message(turn, template, notes) for turn in chat.turns]
        if finder:
            _check_template_suits(finder, chat.turns, messages, tools)
        render = partial(template.render, tools=tools, arguments=escape(chat.template_args))
        try:
            text, replies = write(finder, render, messages, notes)
        except BadRecordError as error:
            if not any("tool_calls" in message for message in messages):
                raise
            try:
                text, replies = write(finder, render, _with_plain_call_ids(messages), notes)
            except BadRecordError:
                raise error from None

        for message in messages:
            role = message["role"]
            if role == "system" and locate(text, _THINK_SWITCH.sub("", message["content"]), 0) < 0:
                raise BadRecordError(f"the chat template would drop system turns: {OTHER_TEMPLATE}")
            if "name" in message and role != "tool" and message["name"] not in text:
                notes.add(f"{UNREAD}the key name of a turn")
        if tools and any(tool["function"]["name"] not in text for tool in tools):
            raise BadRecordError(f"the chat template would drop some of its tools: {OTHER_TEMPLATE}")
        for key, value in chat.template_args.items():
            if key not in template.arguments:
                _refuse_if_mistyped(key, template.arguments - chat.template_args.keys())
                _refuse_if_content(key, value, text)
                notes.add(f"{UNREAD}the key {key} of chat_template_kwargs")
        return text, replies

    def _finder_for(self, chat: Conversation) -> ReplyFinder:
        return self._finder(bool(chat.tools), json.dumps(chat.template_args) if chat.template_args else "{}")

    def _any_finder_for(self, chat: Conversation) -> ReplyFinder | None:
        """None for a template in which replies cannot be found. That one can still write a prompt."""
        with suppress(DataError):
            return self._finder_for(chat)
        return None

    def _template(self, has_tools: bool) -> ChatTemplate:
        """As transformers chooses among named ones."""
        name = "tool_use" if has_tools and "tool_use" in self._templates else "default"
        if name in self._templates:
            return self._templates[name]
        if self._templates:
            raise DataError(
                f"the tokenizer's chat templates are named {', '.join(self._templates)}, and none is the "
                "default: save the one to use as a .jinja file, and set model.chat_template to it"
            )
        raise DataError(
            "the data has chats, and the tokenizer has no chat template, as is usual for a base model. "
            "Set model.chat_template to a .jinja file, or model.tokenizer to the model's instruct "
            "version; or train on plain text, with data.prompt and data.completion"
        )

    def _message(self, turn: Turn, template: ChatTemplate, notes: set[str]) -> Message:
        """What the template gets: escaped, and with the other keys that it reads."""
        escape = self._chat_encoder.escape
        # Keys and roles are ours, and a plain-text header may spell them.
        message = {key: value if key == "role" else escape(value) for key, value in turn.message.items()}
        if turn.is_reply and "think>" in message["content"]:
            message["content"] = self._escape_reply(turn.message["content"])
        if "reasoning_content" in message:
            message |= {key: message["reasoning_content"] for key in REASONING_KEYS if key in template.words}
        for key, value in turn.other_keys.items():
            if key in template.words:
                message[key] = escape(value)
            elif value not in ("", [], {}):
                notes.add(f"{UNREAD}the key {key} of a turn")
        for key in turn.other_part_keys:
            notes.add(f"{UNREAD}the key {key} of a part")
        return message

    def _escape_reply(self, text: str) -> str:
        """A reply's think tags are tokens even where the tokenizer calls them special."""
        escape = self._chat_encoder.escape
        return escape(text).replace(escape("<think>"), "<think>").replace(escape("</think>"), "</think>")

    def _learned_spans(self, text: str, turns: list[Turn], replies: list[Reply], train_on: str) -> list[Span]:
        said = [turn for turn in turns if turn.is_reply]
        learned = [self._spans_of(text, turn, reply) for turn, reply in zip(said, replies, strict=True)]
        if train_on != "all":
            kept = [spans for spans in learned if spans]
            return list(itertools.chain(*(kept[-1:] if train_on == "last_turn" else kept)))
        gaps = [
            gap
            for reply, spans in zip(replies, learned, strict=True)
            for gap in _gaps(spans, reply.start, reply.end)
        ]
        ends, position = iter(reply.end for reply in replies), 0
        for turn in turns:
            if turn.is_reply:
                position = next(ends)
            elif turn.parts or not turn.learned:
                parts = turn.parts or [(turn.message["content"], False)]
                gaps += self._find_parts(
                    text, parts, 0 if turn.message["role"] == "system" else position, False
                )
        return _gaps(sorted(gaps), 0, len(text))

    def _spans_of(self, text: str, turn: Turn, reply: Reply) -> list[Span]:
        """What is learned of one reply."""
        if not turn.parts:
            return [(reply.start, reply.end)] if turn.learned else []
        others = self._find_parts(text[: reply.end], turn.parts, reply.start, not turn.learned)
        return _gaps(others, reply.start, reply.end) if turn.learned else others

    def _find_parts(
        self, text: str, parts: list[tuple[str, bool]], position: int, wanted: bool
    ) -> list[Span]:
        """Those whose flag is `wanted`, each with the space before it. Dropped reasoning is passed over."""
        spans = []
        for part, learned in parts:
            for piece in filter(str.strip, THINK_TAGS.split(self._escape_reply(part))):
                if (end := locate(text, piece, position)) >= 0:
                    start = text.find(piece.split()[0], position, end)
                    start = position + len(text[position : max(start, position)].rstrip())
                    spans += [(start, end)] * (learned == wanted)
                    position = end
        return spans

    def _make_finder(self, has_tools: bool, template_args: str) -> ReplyFinder:
        tools, arguments = PROBE_TOOLS if has_tools else None, json.loads(template_args)
        added = [token.content for token in self._tokenizer.backend.get_added_tokens_decoder().values()]
        return ReplyFinder(partial(self._template(has_tools).render, tools=tools, arguments=arguments), added)

    @cached_property
    def _usual_finders(self) -> list[ReplyFinder]:
        """None where replies cannot be found, which stands in the way of training on chats alone."""
        finders = []
        for has_tools in False, True:
            with suppress(DataError):
                finders.append(self._finder(has_tools, "{}"))
        return finders

    @cached_property
    def _markers(self) -> Markers:
        return Markers(self._tokenizer, self._usual_finders)

    @cached_property
    def _chat_encoder(self) -> TextEncoder:
        marks = [mark for finder in self._usual_finders for mark in finder.marks if mark]
        return TextEncoder(self._tokenizer, marks, parse=self._parse)

    @cached_property
    def _plain_encoder(self) -> TextEncoder:
        marks = [mark for finder in self._usual_finders for mark in finder.marks if mark]
        others = [mark for mark in marks if not any(token in mark for token in self._tokenizer.user_tokens)]
        return TextEncoder(self._tokenizer, others, parse=self._parse)


def _encode(encoder: TextEncoder, text: str, spans: list[Span], most_tokens: int | None = None) -> Encoded:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecordError(
            f"its text has {text[error.start]!a}, which is half of a character: remove it"
        ) from None
    notes = {"spells_special"} if encoder.hides_special(text) else set()
    return Encoded(*encoder.encode(text, spans, most_tokens), notes)


def _check_template_suits(
    finder: ReplyFinder, turns: list[Turn], messages: list[Message], tools: Any
) -> None:
    """Refuse what the template never writes, and give reasoning that came as a part a place in the text."""
    if tools and not finder.writes_tools:
        raise BadRecordError(f"the chat template would drop its tools: {OTHER_TEMPLATE}")
    for turn, message in zip(turns, messages, strict=True):
        if not finder.writes_calls and ("tool_calls" in message or message["role"] == "tool"):
            raise BadRecordError(f"the chat template would drop its tool calls or results: {OTHER_TEMPLATE}")
        if not finder.writes_system and message["role"] == "system":
            raise BadRecordError(f"the chat template would drop system turns: {OTHER_TEMPLATE}")
        if not finder.writes_reasoning and message.get("reasoning_content", "").strip():
            if not (turn.may_inline_reasoning or finder.opens_reasoning):
                raise _no_place_for_reasoning()
            message["content"] = f"<think>\n{message['reasoning_content']}\n</think>\n\n{message['content']}"
            for key in REASONING_KEYS:
                message.pop(key, None)


def _render_generation_prompt(
    finder: ReplyFinder | None, render: Render, messages: list[Message], notes: set[str]
) -> _Rendering:
    """The text that the model is given to write the next reply."""
    text = render(messages, prompt=True)
    return text, finder.find(text, messages) if finder else []


def _render_chat(finder: ReplyFinder, render: Render, messages: list[Message], notes: set[str]) -> _Rendering:
    """The template's own text, if its last reply follows what the model is given at inference."""
    text = finder.closed(render(messages), messages[-1])
    replies = finder.find(text, messages)
    last = max((index for index, message in enumerate(messages) if message["role"] == "assistant"), default=0)
    if last == 0:
        return text, replies
    prompt = render(messages[:last], prompt=True)
    if text.startswith(prompt) and replies[-1].has_reasoning and len(prompt) < replies[-1].end:
        return text, [*replies[:-1], replies[-1]._replace(start=max(len(prompt), replies[-1].opened))]

    notes.add("rebuilt")
    if last < len(messages) - 1:  # turns that no reply follows can change how it is written
        return _render_chat(finder, render, messages[: last + 1], notes)
    reply, given = replies[-1], finder.given_by(prompt, messages[last - 1]["role"])
    written = _continuation(given, text[reply.opened : reply.end], messages[last], reply.has_reasoning)
    whole = Reply(len(prompt), len(prompt), len(prompt + written), True)
    return prompt + written + text[reply.end :], [*finder.find(prompt, messages[:last]), whole]


def _continuation(given: str, written: str, message: Message, has_reasoning: bool) -> str:
    """A reply as the template wrote it, changed to follow `given`, the end of the generation prompt."""
    thought = "\n".join(each.strip() for each in split_reasoning(message)[0])
    _, closed, answer = written.rpartition("</think>")
    if given.rstrip().endswith("<think>"):
        if closed and has_reasoning:
            return written.lstrip().removeprefix("<think>").lstrip("\n" * given.endswith("\n"))
        return f"{thought}\n</think>\n\n{answer.lstrip()}"
    if thought and given.strip() and not (has_reasoning and written.startswith(given)):
        raise BadRecordError(
            "its last reply has reasoning, and the template's generation prompt turns reasoning off. Turn it "
            "on with the template's own switch, as in model.template_args = { enable_thinking = true }, or "
            "take the reasoning out of the data"
        )
    if has_reasoning:
        return written.removeprefix(given) if written.startswith(given) else answer.lstrip()
    if "reasoning_content" in message:
        raise _no_place_for_reasoning()
    return f"<think>\n{thought}\n</think>\n\n{answer.lstrip()}"


def _no_place_for_reasoning() -> BadRecordError:
    return BadRecordError(
        "the chat template has no place for its separate reasoning field. Put the reasoning into the "
        "content between <think> and </think>, or take it out, or choose a template or model.template_args "
        "that write it"
    )


def _end_of_open_prompt(turns: list[Turn]) -> int | None:
    """The index of the turn that goes on with a reply which the prompt has started, if there is one."""
    pairs = enumerate(itertools.pairwise(turns), 1)
    return next((end for end, (before, turn) in pairs if before.is_open and turn.is_reply), None)


def _only_text_can_go_on() -> BadRecordError:
    return BadRecordError(
        "its prompt ends inside the assistant's reply, so that only text can follow, and no tool call, "
        "reasoning field or further turn. End the prompt with a user's turn, or put those into the content"
    )


def _refuse_if_mistyped(key: str, unset: set[str]) -> None:
    """Public data has arguments for other models' templates, so only one that is nearly right is an error."""
    for alike in difflib.get_close_matches(key, unset, n=1, cutoff=0.8):
        raise BadRecordError(
            f"its chat_template_kwargs has {key}, which the template does not read. Did you mean {alike}?"
        )


def _refuse_if_content(key: str, value: Any, text: str) -> None:
    """Another template's switch can be passed over. Its prose or list, such as a system text, cannot."""
    is_lost_prose = isinstance(value, str) and len(value.split()) > 1 and value.strip() not in text
    if is_lost_prose or (isinstance(value, list) and value):
        raise BadRecordError(
            f"the chat template would drop {key} of its chat_template_kwargs. Move that into the turns, or "
            "set model.chat_template to one that reads it. To go without it, set data.ignore_columns = "
            '["chat_template_kwargs"]'
        )


def _with_plain_call_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates want ids of nine characters. A result with no known id answers the first call."""
    result, numbers, waiting = [], itertools.count(1), list[tuple[Any, str]]()
    for message in messages:
        if "tool_calls" in message:
            waiting = [(call.get("id"), f"call{next(numbers):05d}") for call in message["tool_calls"]]
            calls = [
                call | {"id": new} for call, (_, new) in zip(message["tool_calls"], waiting, strict=True)
            ]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            answered = next((pair for pair in waiting if pair[0] == message.get("tool_call_id")), waiting[0])
            waiting.remove(answered)
            message = message | {"tool_call_id": answered[1]}
        result.append(message)
    return result


def _gaps(spans: list[Span], start: int, end: int) -> list[Span]:
    """What `spans`, which are in order, leave of a range."""
    edges = [start, *itertools.chain(*spans), end]
    return [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]
