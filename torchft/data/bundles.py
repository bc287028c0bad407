"""Divides a chat's branches into bundles, each of which is computed in one micro-batch.

A bundle computes its history once, so a chat is one bundle where it can be. But all its branches together
may be far longer than data.max_seq_len, which is how a user bounds the memory.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

from torchft.data.step_plan import UNSHARED_BUDGETS


class Bundle(NamedTuple):
    """A `Bundle` is some branches in a row of one chat."""

    places: range  # of those branches, among the chat's
    tokens: int  # that are computed, with the history counted once
    path_tokens: int  # of its branches, each counted in full. Attention gathers keys and values for so many


class BranchSizes(NamedTuple):
    """`BranchSizes` tells the planner how large a dataset's chats with branches get, at the most."""

    bundle_tokens: int = 0  # see Bundle, for this and the next
    bundle_path_tokens: int = 0
    repeats: float = 1.0  # a bundle's path tokens for each token that it computes
    chat_path_tokens: int = 0  # of all the branches of a chat

    @classmethod
    def of_chat(cls, bundles: list[Bundle]) -> Self:
        """Return the sizes of the one chat that has these bundles."""
        return cls(
            bundle_tokens=max(bundle.tokens for bundle in bundles),
            bundle_path_tokens=max(bundle.path_tokens for bundle in bundles),
            repeats=max(bundle.path_tokens / bundle.tokens for bundle in bundles),
            chat_path_tokens=sum(bundle.path_tokens for bundle in bundles),
        )

    def covering(self, other: "BranchSizes") -> "BranchSizes":
        """Return the larger of each size, of these and of `other`."""
        return BranchSizes(
            bundle_tokens=max(self.bundle_tokens, other.bundle_tokens),
            bundle_path_tokens=max(self.bundle_path_tokens, other.bundle_path_tokens),
            repeats=max(self.repeats, other.repeats),
            chat_path_tokens=max(self.chat_path_tokens, other.chat_path_tokens),
        )


NO_BRANCHES = BranchSizes()


def divide_into_bundles(lengths: list[int], history: list[int], limit: int) -> Iterator[Bundle]:
    """Yield the fewest bundles of a chat that each fit a micro-batch of `limit` tokens.

    Branch i has `lengths[i]` tokens, of which the first `history[i]` are those of the branch before. A bundle
    has one branch even if that is over the limit.
    """
    bundle = Bundle(range(1), lengths[0], lengths[0])
    for place in range(1, len(lengths)):
        length = lengths[place]
        places = range(bundle.places.start, place + 1)
        grown = Bundle(places, bundle.tokens + length - history[place], bundle.path_tokens + length)
        if grown.tokens <= limit and grown.path_tokens <= UNSHARED_BUDGETS * limit:
            bundle = grown
        else:
            yield bundle
            bundle = Bundle(range(place, place + 1), length, length)
    yield bundle
