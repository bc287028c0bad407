"""Turns text into ids and a mask, and keeps users' text from spelling a special token.

A spelling in users' text is broken by a mark that the tokenizer removes after it has looked for special
tokens. So the text gets the ids that it would have if there were no such token.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import tokenizers

from torchft.data.tokenizer import Tokenizer

Span = tuple[int, int]

_MARK = "\N{WIGGLY VERTICAL LINE}"  # rare, and left alone by a template's trim and tojson
_BREAK, _REAL_MARK = _MARK + "0", _MARK + "1"
_LONGEST_REMEMBERED = 16_384


def any_of(spellings: Iterable[str]) -> str:
    """A pattern for the longest of `spellings` that matches; for none, one that never matches."""
    return "|".join(map(re.escape, sorted(set(spellings), key=lambda text: (-len(text), text)))) or "(?!)"


class Speller:
    def __init__(self, tokenizer: Tokenizer, marks: Iterable[str] = ()) -> None:
        """`marks` are further spellings that only a template may write."""
        self._tokenizer = tokenizer
        specials = any_of(token.content for token in tokenizer.specials)
        reserved = any_of([*marks, *(token.content for token in tokenizer.specials)])
        self._special = re.compile(specials)
        self._reserved = re.compile(reserved)
        self._start_of_reserved = re.compile(f"(?={reserved}).", re.DOTALL)
        # The text before such a token has no say in the ids from it on.
        fences = any_of(t.content for t in tokenizer.specials if not (t.lstrip or t.single_word))
        self._fence = re.compile(fences)
        self._remembered_ids = lru_cache(maxsize=512)(self._new_ids)

    def protect(self, value: Any) -> Any:
        """`value`, with every reserved spelling in its strings and keys broken."""
        if isinstance(value, str):
            text = value.replace(_MARK, _REAL_MARK)
            if self._reserved.search(text):
                return self._start_of_reserved.sub(rf"\g<0>{_BREAK}", text)
            return text
        if isinstance(value, dict):
            return {self.protect(key): self.protect(item) for key, item in value.items()}
        return [self.protect(item) for item in value] if isinstance(value, list) else value

    def hides_special(self, text: str) -> bool:
        """Whether `protect` kept some part of this text from being a special token."""
        if _BREAK not in text:
            return False
        return len(self._special.findall(text.replace(_BREAK, ""))) > len(self._special.findall(text))

    def encode(self, text: str, spans: Sequence[Span] = ()) -> tuple[list[int], bytearray]:
        """The ids of a template's and protected text, and a 1 for each that overlaps one of `spans`."""
        # Most pieces (system prompts, turn headers) recur, and are tokenized once.
        starts = [0, *(match.start() for match in self._fence.finditer(text, 1))]
        pieces = [self._ids(text[a:b]) for a, b in zip(starts, [*starts[1:], len(text)], strict=True)]
        ids: list[int] = []
        counts = []
        for piece in pieces:
            counts.append(len(ids))
            ids += piece
        mask = bytearray(len(ids))
        for start, end in spans:
            edges = []
            for position, round_up in (start, False), (end, True):
                index = max(bisect_left(starts, position) - 1, 0)
                head = self._ids(text[starts[index] : position])
                edges.append(counts[index] + self._count_within(pieces[index], head, round_up))
            mask[edges[0] : edges[1]] = b"\1" * (edges[1] - edges[0])
        return ids, mask

    def _count_within(self, ids: list[int], head: list[int], round_up: bool) -> int:
        """How many of `ids` lie in the text of `head`. One that lies across its end counts if `round_up`."""
        if ids[: len(head)] == head:
            return len(head)
        count = next((i for i, (a, b) in enumerate(zip(ids, head, strict=False)) if a != b), len(ids))
        decode = self._tokenizer.decode
        size = len(decode(head))
        while count < len(ids) and len(decode(ids[: count + 1])) <= size:
            count += 1
        return count + (round_up and count < len(ids) and len(decode(ids[:count])) < size)

    def _ids(self, piece: str) -> list[int]:
        return self._remembered_ids(piece) if len(piece) <= _LONGEST_REMEMBERED else self._new_ids(piece)

    def _new_ids(self, piece: str) -> list[int]:
        backend = self._mending_backend if _MARK in piece else self._tokenizer.backend
        return backend.encode_batch_fast([piece], add_special_tokens=False)[0].ids

    @cached_property
    def _mending_backend(self) -> tokenizers.Tokenizer:
        """The tokenizer, with a normalizer that undoes `protect`."""
        spec = json.loads(self._tokenizer.backend.to_str())
        steps = [
            {"type": "Replace", "pattern": {"String": old}, "content": new}
            for old, new in ((_BREAK, ""), (_REAL_MARK, _MARK))
        ]
        if spec["normalizer"] is not None:
            steps.append(spec["normalizer"])
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in spec["added_tokens"]:
            token["normalized"] &= not token["special"]
        return tokenizers.Tokenizer.from_str(json.dumps(spec))
