r"""Splits a chat into branches, so that each reply is learned after the prompt that inference gives for it.

Many templates leave the reasoning out of earlier replies. A finished chat's text then shows the model
answering without reasoning, after a prompt that inference never writes. So the chat is rendered up to each
reply in turn. With Qwen3's template, which keeps reasoning since the user last spoke, and what is learned in
brackets:

    branch 1    ASK [THINK CALL] RESULT [THINK REPLY]
    branch 2    ASK CALL RESULT REPLY ASK_AGAIN [THINK REPLY]

The second reply's rendering extends the first's, so the two are *chained* in one branch. The third's does
not, so it *forks*. What branches have in common is computed once, as any shared prefix is.

A chat without reasoning needs branches too if its earlier replies end in a token that stops nothing. gpt-oss
writes `<|end|>` after those, and generation stops at `<|return|>`.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torchft.errors import BadRecordError
from torchft.tokenizer.chat_rendering import ChatRenderer
from torchft.tokenizer.learned_spans import learned_spans
from torchft.tokenizer.messages import Conversation, Turn
from torchft.tokenizer.reply_spans import Reply
from torchft.tokenizer.text_encoder import Span


class Branch(NamedTuple):
    """A `Branch` is the text of a chat up to one of its replies, with the ranges of it that are learned."""

    text: str
    spans: list[Span]


def is_learned_reply(turn: Turn) -> bool:
    """Return whether a turn is the assistant's, and at least a part of it is learned."""
    return turn.is_reply and (any(learned for _, learned in turn.parts) if turn.parts else turn.learned)


def needs_branches(turns: list[Turn], replies: list[Reply], train_on: str) -> bool:
    """Return whether a whole chat's rendering, with these `replies`, would teach one of them wrongly.

    That is a reply to learn which has lost its reasoning, or whose ending would not stop generation.
    """
    indices = [index for index, turn in enumerate(turns) if turn.is_reply]
    to_learn = _replies_to_learn(turns, train_on)
    return any(
        index in to_learn and not (reply.has_reasoning and reply.stops)
        for index, reply in zip(indices, replies, strict=True)
    )


def branches_of(
    chat: Conversation, renderer: ChatRenderer, train_on: str, notes: set[str]
) -> Iterator[Branch]:
    """Yield a chat's branches in order. Whatever is to be learned is learned in exactly one of them."""
    ends = [index + 1 for index in _replies_to_learn(chat.turns, train_on)]
    if train_on == "all" and ends[-1] < len(chat.turns):
        ends.append(len(chat.turns))

    growing = Branch("", [])
    replies_done = 0  # how many replies the renderings so far have covered
    for end in ends:
        turns = chat.turns[:end]
        try:
            text, replies = renderer.render_chat(replace(chat, turns=turns), notes)
        except BadRecordError as error:
            raise BadRecordError(f"up to turn {end}, {error}") from None
        if end < len(chat.turns):
            text = text[: replies[-1].end]  # what follows the reply's end belongs to the next turn
        new_from = replies[replies_done - 1].end if replies_done else 0
        all_spans = learned_spans(text, turns, replies, train_on, renderer.escape_reply)
        spans = [(max(start, new_from), stop) for start, stop in all_spans if stop > new_from]
        replies_done = len(replies)

        if text.startswith(growing.text):
            growing = Branch(text, growing.spans + spans)
        else:
            yield growing
            growing = Branch(text, spans)
    yield growing


def _replies_to_learn(turns: list[Turn], train_on: str) -> list[int]:
    """Return the indices of the replies that are learned and that answer something.

    A greeting before the user's first turn has no prompt of its own, so it stays as the template writes it.
    """
    asked = (index for index, turn in enumerate(turns) if turn.message["role"] not in ("system", "assistant"))
    first_asked = next(asked, len(turns))
    indices = [index for index, turn in enumerate(turns) if index > first_asked and is_learned_reply(turn)]
    return indices[-1:] if train_on == "last_turn" else indices
