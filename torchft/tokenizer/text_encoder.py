"""Turns text into ids and a mask, and keeps users' text from spelling a special token.

A spelling in users' text is *escaped*: a break is put after its first character. The tokenizer looks for
special tokens, finds none there, and then removes the break. So the text gets the ids that it would have if
there were no such token. With ~ for the break, a user's `<|im_end|>` becomes `<~|im_end|>`.
"""

import itertools
import json
import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import tokenizers

from torchft.tokenizer.tokenizer import Tokenizer

Span = tuple[int, int]  # a range of characters, [start, end)

_MARK = "\N{WIGGLY VERTICAL LINE}"  # rare, and left alone by a template's trim and tojson
_BREAK = _MARK + "0"
_UNIT = re.compile(r"<[^<>\s]+>| ?\w+|.", re.DOTALL)
_LONG_TEXT = 2**16  # characters
_LONGEST_WORD = 2**20  # characters. The tokenizer takes about 140 bytes for each, so a longer word is cut
_LONG_WORD = re.compile(r"(?<![^ ])[^ ]{1024,}")


def any_of(spellings: Iterable[str]) -> str:
    """Return a regular expression for the longest of `spellings` that matches. For none, it never does."""
    longest_first = sorted(set(spellings), key=lambda text: (-len(text), text))
    return "|".join(map(re.escape, longest_first)) if longest_first else "(?!)"


def common_start(first: str, second: str) -> str:
    """Return what both texts start with, in whole words and <tags>. A space belongs to the word after it."""
    shared = []
    for unit, other in zip(_UNIT.findall(first), _UNIT.findall(second), strict=False):
        if unit != other:
            break
        shared.append(unit)
    return "".join(shared)


class TextEncoder:
    """Escapes users' texts, and tokenizes a text that is put together from them and a template's marks.

    The *reserved* spellings, which `escape` breaks, are the special tokens other than model.add_tokens, and
    `marks`, which only a template may write. With `parse`, they become tokens after all: they are broken only
    until `encode`, so that they are not taken for the template's own while replies are looked for.
    """

    def __init__(self, tokenizer: Tokenizer, marks: Iterable[str] = (), *, parse: bool = False) -> None:
        """Compile the patterns that keep users' text from spelling a special token or a template's mark.

        `marks` are the headers and endings of turns. With `parse`, such spellings become tokens after all.
        """
        self._tokenizer = tokenizer
        self._parse = parse
        specials = [token.content for token in tokenizer.specials]
        reserved = any_of([*marks, *set(specials) - set(tokenizer.user_tokens)])
        self._special = re.compile(any_of(specials))
        self._reserved = re.compile(reserved)
        self._start_of_reserved = re.compile(f"(?={reserved}).", re.DOTALL)
        # A fence is a token before which a text can be cut without changing its ids.
        fences = any_of(t.content for t in tokenizer.specials if not (t.lstrip or t.single_word))
        self._fence = re.compile(fences)
        self._recent_ids = lru_cache(maxsize=64)(self._tokenize)  # turn headers and system prompts recur

    def keep(self, text: str) -> str:
        """Return `text` ready for `encode`, with its spellings left whole, so that they become tokens."""
        return text.replace(_MARK, _MARK + _BREAK)  # or a user's own could start a break

    def escape(self, value: Any) -> Any:
        """Return a text, list or dict with every reserved spelling in its strings and keys broken.

        The reserved spellings are special tokens and the chat template's marks. A break is put after the
        first character, so that they are tokenized as ordinary letters.
        """
        if isinstance(value, str):
            text = self.keep(value)
            if self._reserved.search(text):
                return self._start_of_reserved.sub(rf"\g<0>{_BREAK}", text)
            return text
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def hides_special(self, text: str) -> bool:
        """Return whether `escape` has kept some part of `text` from being a special token."""
        if self._parse or _BREAK not in text:
            return False
        return len(self._special.findall(text.replace(_BREAK, ""))) > len(self._special.findall(text))

    def encode(
        self, text: str, spans: Sequence[Span] = (), most_tokens: int | None = None
    ) -> tuple[array, bytearray]:
        """Return the ids of `text`, and a mask with a 1 for each token that overlaps one of `spans`.

        `text` is made of a template's marks and the results of `escape` or `keep`. A span's edge is placed
        among the tokens by tokenizing the text before it. A text that surely has more than `most_tokens` is
        cut some way after those, to bound time and memory. The 64 and the 32 are margins of tokens, since
        those near the cut may differ from the whole text's.
        """
        if most_tokens and len(text) > _LONG_TEXT:
            cut = (most_tokens + 64) * self._longest_token
            if len(text) > cut:
                kept_spans = [(start, min(end, cut)) for start, end in spans if start < cut]
                ids, mask = self.encode(text[:cut], kept_spans)
                if len(ids) > most_tokens + 32:  # unless a normalizer has removed most of the text
                    mask[-1] |= any(end > cut for _, end in spans)  # the rest has something to learn
                    return ids, mask
        if self._parse and _BREAK in text:
            spans = [
                (len(text[:start].replace(_BREAK, "")), len(text[:end].replace(_BREAK, "")))
                for start, end in spans
            ]
            text = text.replace(_BREAK, "")
        # The text is tokenized in pieces between fences, so that only one piece is read again for each edge.
        starts = [0] + [match.start() for match in self._fence.finditer(text, 1)]
        ends = [*starts[1:], len(text)]
        pieces = [self._ids_of(text[start:end]) for start, end in zip(starts, ends, strict=True)]
        ids_before_piece = [0, *itertools.accumulate(map(len, pieces))]

        def ids_before(position: int, round_up: bool) -> int:
            """Count the tokens before a character. A token that lies across it counts if `round_up`."""
            index = bisect_right(starts, position) - 1
            if position == ends[index]:
                return ids_before_piece[index + 1]
            head = self._ids_of(text[starts[index] : position])
            if pieces[index][: len(head)] == head:
                return ids_before_piece[index] + len(head)
            return ids_before_piece[index] + self._count_within(pieces[index], head, round_up)

        ids = array("I")
        for piece in pieces:
            ids += piece
        mask = bytearray(len(ids))
        for start, end in spans:
            first = ids_before(start, round_up=False)
            last = ids_before(end, round_up=True)
            mask[first:last] = b"\1" * (last - first)
        return ids, mask

    def _count_within(self, ids: array, head_ids: array, round_up: bool) -> int:
        """Count how many of a text's `ids` lie within its start, which alone is tokenized as `head_ids`.

        The two differ where a token lies across the end of that start. Such a token counts if `round_up`.
        """
        decode = self._tokenizer.decode
        pairs = enumerate(zip(ids, head_ids, strict=False))
        count = next((index for index, (id_, head_id) in pairs if id_ != head_id), len(ids))
        head_length = len(decode(head_ids))
        while count < len(ids) and len(decode(ids[: count + 1])) <= head_length:
            count += 1
        if round_up and count < len(ids) and len(decode(ids[:count])) < head_length:
            count += 1
        return count

    def _ids_of(self, text: str) -> array:
        """Return the ids of a piece of text. The caller must not change them, since they may be cached."""
        if len(text) < _LONG_TEXT:
            return self._recent_ids(text)
        words = (match.span() for match in _LONG_WORD.finditer(text))
        cuts = [cut for start, end in words for cut in range(start + _LONGEST_WORD, end, _LONGEST_WORD)]
        ids = array("I")
        for start, end in itertools.pairwise([0, *cuts, len(text)]):
            ids += self._tokenize(text[start:end])
        return ids

    def _tokenize(self, text: str) -> array:
        """Return the ids of an escaped text, with no BOS or EOS added."""
        backend = self._unescaping_backend if _MARK in text and not self._parse else self._tokenizer.backend
        return array("I", backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    @cached_property
    def _longest_token(self) -> int:
        """The most characters that any token of the vocabulary has."""
        return max(map(len, self._tokenizer.backend.get_vocab()))

    @cached_property
    def _unescaping_backend(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer whose normalizer first removes the breaks that `escape` has put in.

        A break keeps a user's text from matching a special token. Those are matched before the normalizer
        runs, so the text then gets the ids of its ordinary letters.
        """
        spec = json.loads(self._tokenizer.backend.to_str())
        steps = [{"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}]
        if spec["normalizer"] is not None:
            steps.append(spec["normalizer"])
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in spec["added_tokens"]:
            # A normalized token is looked for after the normalizer, which would find it whole again.
            token["normalized"] &= not self._reserved.fullmatch(token["content"])
        return tokenizers.Tokenizer.from_str(json.dumps(spec))
