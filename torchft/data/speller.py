"""Turns text into ids and a mask, and keeps users' text from spelling a special token.

A spelling in users' text is broken by a mark that the tokenizer removes after it has looked for special
tokens. So the text gets the ids that it would have if there were no such token.
"""

import itertools
import json
import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from torchft.data.tokenizer import Tokenizer
from torchft.data.words import WordCache

Span = tuple[int, int]

_MARK = "\N{WIGGLY VERTICAL LINE}"  # rare, and left alone by a template's trim and tojson
_BREAK, _REAL_MARK = _MARK + "0", _MARK + "1"
_UNIT = re.compile(r"<[^<>\s]+>| ?\w+|.", re.DOTALL)
_ID_SIZE = array("I").itemsize


def any_of(spellings: Iterable[str]) -> str:
    """A pattern for the longest of `spellings` that matches; for none, one that never matches."""
    longest_first = sorted(set(spellings), key=lambda text: (-len(text), text))
    return "|".join(map(re.escape, longest_first)) if longest_first else "(?!)"


def common_start(first: str, second: str) -> str:
    """What both texts start with, in whole words and <tags>. A space belongs to the word after it."""
    pairs = zip(_UNIT.findall(first), _UNIT.findall(second), strict=False)
    return "".join(unit for unit, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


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
        self._words = WordCache(tokenizer.backend, self._encode_word)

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

    def encode(self, text: str, spans: Sequence[Span] = ()) -> tuple[array, bytearray]:
        """The ids of a template's and protected text, and a 1 for each that overlaps one of `spans`."""
        starts = [0] + [match.start() for match in self._fence.finditer(text, 1)]
        pieces = [self._words.ids(text[a:b]) for a, b in itertools.pairwise([*starts, len(text)])]
        sizes = [0, *itertools.accumulate(map(len, pieces))]

        def ids_before(position: int, round_up: bool) -> int:
            index = bisect_right(starts, position) - 1
            head = self._words.ids(text[starts[index] : position])
            if pieces[index].startswith(head):
                return (sizes[index] + len(head)) // _ID_SIZE
            return sizes[index] // _ID_SIZE + self._count_within(pieces[index], head, round_up)

        ids = array("I", b"".join(pieces))
        mask = bytearray(len(ids))
        for start, end in spans:
            first, last = ids_before(start, False), ids_before(end, True)
            mask[first:last] = b"\1" * (last - first)
        return ids, mask

    def _count_within(self, whole: bytes, head: bytes, round_up: bool) -> int:
        """How many ids of `whole` lie in the text of `head`. One across its end counts if `round_up`."""
        ids, head_ids, decode = array("I", whole), array("I", head), self._tokenizer.decode
        count = next((i for i, (a, b) in enumerate(zip(ids, head_ids, strict=False)) if a != b), len(ids))
        size = len(decode(head_ids))
        while count < len(ids) and len(decode(ids[: count + 1])) <= size:
            count += 1
        return count + (round_up and count < len(ids) and len(decode(ids[:count])) < size)

    def _encode_word(self, word: str) -> list[int]:
        backend = self._mending_backend if _MARK in word else self._tokenizer.backend
        return backend.encode_batch_fast([word], add_special_tokens=False)[0].ids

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
            token["normalized"] &= not self._reserved.fullmatch(token["content"])
        return tokenizers.Tokenizer.from_str(json.dumps(spec))
