"""Which tokens of a prompt need not be computed, because the prompts before it began in the same way."""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from torchft.model.state import Span

MOST_FORKS = 3  # enough for a system prompt, a document under it, and a question that gets several replies


class PromptKeys(NamedTuple):
    """`PromptKeys` are what a prompt is compared with others by."""

    keys: list[int]  # a share key for each token
    is_long: bool = False  # it has LongRoPE's long factors, and so shares nothing with a prompt that has not

    def reusable_from(self, earlier: "PromptKeys") -> int:
        """Count the tokens that this prompt can take from an earlier one.

        The last token is never among them, since its logits are needed.
        """
        if self.is_long != earlier.is_long:
            return 0
        most = min(len(self.keys) - 1, len(earlier.keys))
        return next((index for index in range(most) if self.keys[index] != earlier.keys[index]), most)


class PrefixReuse:
    """`PrefixReuse` remembers the last prompt that was computed, and gives each next prompt its span.

    If the model's states `can_rewind`, a span starts where the prompt stops agreeing with the last one.
    Otherwise it starts from a fork: a prefix at which a copy of the states was kept, because a waiting prompt
    would leave there. For the prompts ABCD, ABCD and ABXY, the first span is 0:4 with the forks 2 and 3, the
    second is 3:4, and the third 2:4.
    """

    def __init__(self, can_rewind: bool) -> None:
        self._can_rewind = can_rewind
        self._computed = PromptKeys([])  # the last prompt, as far as it is computed
        self._forks: list[int] = []  # of that prompt, ascending
        self._is_unfinished = False  # then the next span goes on with the same prompt

    def rewind_for(self, prompt: PromptKeys) -> int:
        """Forget what `prompt` cannot reuse of the last prompt, and return where its span will start."""
        start = prompt.reusable_from(self._computed)
        if not (self._can_rewind or self._is_unfinished):
            self._forks = [fork for fork in self._forks if fork <= start]
            start = max(self._forks, default=0)
        self._computed = PromptKeys(prompt.keys[:start], prompt.is_long)
        return start

    def next_span(self, prompt: PromptKeys, most_tokens: int, row: int, later: Iterable[PromptKeys]) -> Span:
        """Return the span of `prompt` to compute next, of at most `most_tokens`.

        It gets `row` if it completes the prompt. If not, the next call must be for the same prompt. `later`
        are the prompts that wait after this one, in order.
        """
        start = self.rewind_for(prompt)
        stop = min(len(prompt.keys), start + most_tokens)
        self._computed = PromptKeys(prompt.keys[:stop], prompt.is_long)
        self._is_unfinished = stop < len(prompt.keys)
        if not self._can_rewind:
            new_forks = [fork for fork in _leaving_points(prompt, later, start) if fork <= stop]
            self._forks = _most_useful(sorted({*self._forks, *new_forks}))
        if self._is_unfinished:
            return Span(start, stop, None, tuple(sorted({*self._forks, stop})))
        return Span(start, stop, row, tuple(self._forks))


def _leaving_points(prompt: PromptKeys, later: Iterable[PromptKeys], after: int) -> set[int]:
    """Find the positions past `after` at which the `later` prompts, in their order, leave `prompt`."""
    points = set()
    common = len(prompt.keys)
    for other in later:
        common = min(common, other.reusable_from(prompt))  # once a prompt has left, the longer forks are gone
        if common <= after:
            break
        points.add(common)
    return points


def _most_useful(forks: list[int]) -> list[int]:
    """Reduce ascending forks to `MOST_FORKS`, by dropping those that are closest to the fork before them.

    A prompt that would have started from a dropped fork starts from the one before, and loses only that gap.
    """
    forks = list(forks)
    while len(forks) > MOST_FORKS:
        gaps = [fork - before for before, fork in pairwise([0, *forks])]
        del forks[gaps.index(min(gaps))]
    return forks
