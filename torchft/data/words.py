"""Tokenizes each distinct word once, for the tokenizers where that cannot change the ids."""

import json
import re
from array import array
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import tokenizers

from torchft.data.vocabularies import LLAMA3_WORDS

# A word ends where a space follows anything but white space.
_WORD = re.compile(r".[^ ]*(?:(?<=[\s▁]) [^ ]*)*", re.DOTALL)
# Llama 3's and Qwen's. No match of these, or of ByteLevel's own pattern, reaches over a word's end.
_KNOWN_PATTERNS = (LLAMA3_WORDS, LLAMA3_WORDS.replace(r"\p{N}{1,3}", r"\p{N}"))
_CHARACTERS_KEPT = 2**21
_LONGEST_RECENT = 2**16


class WordCache(dict[str, bytes]):
    """Ids are kept as the bytes of an array("I"), which are small and quick to join."""

    def __init__(self, backend: tokenizers.Tokenizer, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode
        self._split = _WORD.findall if words_stand_alone(backend) else lambda text: [text]
        self._characters = 0
        self._recent = lru_cache(maxsize=64)(self._join)  # turn headers and system prompts recur whole

    def ids(self, text: str) -> bytes:
        return self._recent(text) if len(text) < _LONGEST_RECENT else self._join(text)

    def _join(self, text: str) -> bytes:
        return b"".join(map(self.__getitem__, self._split(text)))

    def __missing__(self, word: str) -> bytes:
        if self._characters > _CHARACTERS_KEPT:
            self.clear()
            self._characters = 0
        self._characters += len(word)
        ids = self[word] = array("I", self._encode(word)).tobytes()
        return ids


def words_stand_alone(backend: tokenizers.Tokenizer) -> bool:
    """Whether a text's ids are those of its words, one after another. Unknown steps count against it."""
    added = backend.get_added_tokens_decoder().values()
    if any(token.rstrip or token.lstrip or " " in token.content for token in added):
        return False
    if _steps(backend.normalizer, "normalizers") not in ([], [{"type": "NFC"}]):
        return False
    match _steps(backend.pre_tokenizer, "pretokenizers"):
        case [{"type": "ByteLevel", "use_regex": True}]:
            return True
        case [{"type": "Digits"}, {"type": "ByteLevel", "use_regex": True, "add_prefix_space": False}]:
            return True
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False},
        ]:
            return pattern in _KNOWN_PATTERNS
        case [{"type": "Metaspace", "replacement": "▁"}]:
            # Nothing splits the text here, so that it depends on no token having a space inside.
            merges_only = isinstance(backend.model, tokenizers.models.BPE) and not backend.model.ignore_merges
            return merges_only and not any("▁" in token.lstrip("▁") for token in backend.get_vocab())
    return False


def _steps(stage: Any, key: str) -> list[dict[str, Any]]:
    if stage is None:
        return []
    spec = json.loads(stage.__getstate__())
    return spec.get(key, [spec])
