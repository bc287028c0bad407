"""Works out which characters of a rendered chat the loss covers."""

import itertools
from collections.abc import Callable

from torchft.tokenizer.messages import Turn
from torchft.tokenizer.reply_spans import THINK_TAGS, Reply, locate
from torchft.tokenizer.text_encoder import Span

Escape = Callable[[str], str]  # makes a turn's text what it became in the rendering


def learned_spans(
    text: str, turns: list[Turn], replies: list[Reply], train_on: str, escape: Escape
) -> list[Span]:
    """Return the ranges of `text` that are learned, in order.

    `text` is the rendering of `turns`, and `replies` has the place in it of each of the assistant's turns.
    `train_on` is the value of data.train_on.
    """
    reply_turns = [turn for turn in turns if turn.is_reply]
    spans_by_reply = [
        _spans_of_reply(text, turn, reply, escape) for turn, reply in zip(reply_turns, replies, strict=True)
    ]
    if train_on != "all":
        kept = [spans for spans in spans_by_reply if spans]
        if train_on == "last_turn":
            kept = kept[-1:]
        return list(itertools.chain(*kept))

    # Everything is learned, so collect what the record has marked as not to be.
    masked = []
    for reply, spans in zip(replies, spans_by_reply, strict=True):
        masked += _gaps(spans, reply.start, reply.end)
    reply_ends = (reply.end for reply in replies)
    position = 0
    for turn in turns:
        if turn.is_reply:
            position = next(reply_ends)
        elif turn.parts or not turn.learned:
            parts = turn.parts or [(turn.message["content"], False)]
            start = 0 if turn.message["role"] == "system" else position  # a template may move it up
            masked += _find_parts(text, parts, start, escape, learned=False)
    return _gaps(sorted(masked), 0, len(text))


def _spans_of_reply(text: str, turn: Turn, reply: Reply, escape: Escape) -> list[Span]:
    """Return the learned ranges of one reply. Its parts may be exceptions to the turn's own flag.

    The ranges are of characters in `text`, the rendered chat, and learned means that the loss covers them.
    """
    if not turn.parts:
        return [(reply.start, reply.end)] if turn.learned else []
    exceptions = _find_parts(text[: reply.end], turn.parts, reply.start, escape, learned=not turn.learned)
    return _gaps(exceptions, reply.start, reply.end) if turn.learned else exceptions


def _find_parts(
    text: str, parts: list[tuple[str, bool]], position: int, escape: Escape, *, learned: bool
) -> list[Span]:
    """Return the ranges in `text`, from `position` on, of the parts of a turn whose flag equals `learned`.

    A range includes the white space before its part, since a token starts with its space. A part that the
    template has dropped, as it may reasoning, is passed over.
    """
    spans = []
    for part, is_learned in parts:
        for piece in filter(str.strip, THINK_TAGS.split(escape(part))):
            end = locate(text, piece, position)
            if end < 0:
                continue
            if is_learned == learned:
                first_word = max(text.find(piece.split()[0], position, end), position)
                start = position + len(text[position:first_word].rstrip())
                spans.append((start, end))
            position = end
    return spans


def _gaps(spans: list[Span], start: int, end: int) -> list[Span]:
    """Return the ranges between `start` and `end` that `spans`, which are in order, do not cover."""
    gaps = []
    for span_start, span_end in [*spans, (end, end)]:
        if start < span_start:
            gaps.append((start, span_start))
        start = span_end
    return gaps
