"""Conversations and plain text, as the ids that a model is trained on and prompted with."""

import itertools
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from torchft.data.bad_record import BadRecordError
from torchft.data.messages import Conversation, read_messages
from torchft.data.speller import Span, Speller
from torchft.data.template import Message, Template
from torchft.data.tokenizer import Tokenizer
from torchft.data.turns import Turns
from torchft.errors import DataError

_OTHER_TEMPLATE = "set model.chat_template to a template that writes them, or take them out of the data"


class Encoded(NamedTuple):
    ids: array
    mask: bytearray  # 1 where the loss covers the token
    notes: set[str]  # what the user should be told of, as keys of encoder.COUNTS


class Chat:
    def __init__(self, tokenizer: Tokenizer, date: str | None) -> None:
        self._tokenizer = tokenizer
        source = tokenizer.template
        self._template = None if source is None else Template(source, tokenizer.named_tokens, date)

    @cached_property
    def stop_ids(self) -> list[int]:
        """The end-of-turn token and EOS."""
        ending = [] if self._turns is None else [self._tokenizer.backend.token_to_id(self._turns.ending)]
        return [id_ for id_ in dict.fromkeys([*ending, self._tokenizer.eos_id]) if id_ is not None]

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        """What the model continues to give the next reply. With no template, the messages' plain text."""
        protected = self._protect(read_messages(list(messages)).messages)
        if self._template is None:
            text = "".join(message["content"] for message in protected)
            return [*self._tokenizer.start_ids, *self._encode(text, []).ids]
        return self._encode(self._template.render(protected, prompt=True), []).ids.tolist()

    def encode_conversation(self, conversation: Conversation, train_on: str) -> Encoded:
        if self._template is None:
            raise DataError(
                "the data has chats, and the tokenizer has no chat template, as is usual for a base model. "
                "Set model.chat_template to a .jinja file, or model.tokenizer to the model's instruct "
                "version; or train on plain text, with data.prompt and data.completion"
            )
        messages, tools = self._protect(conversation.messages), self._speller.protect(conversation.tools)
        text = self._template.render(messages, tools)
        turns = self._turns or self._learn_turns(self._template)  # the second says why there are none
        _check_nothing_is_dropped(turns, messages, tools)
        replies = _find_replies(turns, text, len(conversation.learned))
        encoded = self._encode(text, _supervised(replies, conversation.learned, train_on, len(text)))
        said = (message for message in messages if message["role"] == "assistant")
        for reply, (start, end) in zip(said, replies, strict=True):
            encoded.notes.update(_check_reply(reply, text[start:end]))
        return encoded

    def encode_plain(self, prompt: str, completion: str) -> Encoded:
        """BOS if the tokenizer adds one, the two texts, and EOS. The loss covers what follows the prompt."""
        if self._tokenizer.eos_id is None:
            raise DataError("the tokenizer has no EOS token to end a text: set eos_token in its config file")
        text = self._speller.protect(prompt + completion)
        seam = len(text) - len(self._speller.protect(completion))
        ids, mask, notes = self._encode(text, [(seam, len(text))])
        start = array("I", self._tokenizer.start_ids)
        ids.append(self._tokenizer.eos_id)
        return Encoded(
            start + ids,
            bytearray(len(start)) + mask + b"\1",
            notes if completion else notes | {"empty_reply"},
        )

    def _encode(self, text: str, spans: list[Span]) -> Encoded:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRecordError(
                f"its text has {text[error.start]!a}, which is half of a character: remove it"
            ) from None
        notes = {"spells_special"} if self._speller.hides_special(text) else set()
        return Encoded(*self._speller.encode(text, spans), notes)

    def _protect(self, messages: list[Message]) -> list[Message]:
        # Keys and roles are ours, and a plain-text header may spell them.
        protect = self._speller.protect
        return [
            {key: value if key == "role" else protect(value) for key, value in message.items()}
            for message in messages
        ]

    def _learn_turns(self, template: Template) -> Turns:
        added = self._tokenizer.backend.get_added_tokens_decoder().values()
        return Turns(template, [token.content for token in added])

    @cached_property
    def _turns(self) -> Turns | None:
        """None where replies cannot be found, which stands in the way of training on chats alone."""
        try:
            return None if self._template is None else self._learn_turns(self._template)
        except DataError:
            return None

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self._tokenizer, [] if self._turns is None else self._turns.marks)


def _check_nothing_is_dropped(turns: Turns, messages: list[Message], tools: list[Any] | None) -> None:
    if tools and not turns.writes_tools:
        raise BadRecordError(f"the chat template would drop its tools: {_OTHER_TEMPLATE}")
    if not turns.writes_calls and any("tool_calls" in turn or turn["role"] == "tool" for turn in messages):
        raise BadRecordError(f"the chat template would drop its tool calls or results: {_OTHER_TEMPLATE}")
    if not turns.writes_system and any(turn["role"] == "system" for turn in messages):
        raise BadRecordError(f"the chat template would drop system turns: {_OTHER_TEMPLATE}")


def _find_replies(turns: Turns, text: str, count: int) -> list[Span]:
    spans = turns.find(text)
    if len(spans) != count:
        raise BadRecordError(
            f"it has {count} assistant turns, and the chat template writes {len(spans)}, so that "
            "there is no telling which tokens are whose: make the user and the assistant take turns"
        )
    return spans


def _supervised(replies: list[Span], learned: list[bool], train_on: str, size: int) -> list[Span]:
    if train_on == "all":
        gaps = [span for span, learn in zip(replies, learned, strict=True) if not learn]
        edges = [0, *itertools.chain(*gaps), size]
        return list(zip(edges[::2], edges[1::2], strict=True))
    spans = list(itertools.compress(replies, learned))
    return spans[-1:] if train_on == "last_turn" else spans


def _check_reply(reply: Message, written: str) -> list[str]:
    """The notes that a reply deserves, given what the template made of it."""
    content, calls = reply["content"], reply.get("tool_calls", ())
    if calls and any(call["function"]["name"] not in written for call in calls):
        raise BadRecordError(f"the chat template would drop some of its tool calls: {_OTHER_TEMPLATE}")
    if not calls and not content:
        return ["empty_reply"]
    thought, closed, answer = content.rpartition("</think>")
    thought = reply.get("reasoning_content", thought.rpartition("<think>")[2] if closed else "")
    return [] if thought.strip() in written and answer.strip() in written else ["abridged"]
