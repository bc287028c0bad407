"""Lets rank 0 of a simulated job evaluate by generating: it makes and scores the absent ranks' replies too.

torchft shares those out and then gathers them, and a copy of rank 0's cannot stand for the others'.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any


def generate_alone(generator: Any) -> None:
    """`generator` is the module that defines torchft's Generator."""
    generator.Generator.__init__ = _alone(generator.Generator.__init__, generator.Ranks)


def score_alone(scoring: Any) -> None:
    """`scoring` is the module that defines torchft's score_replies."""
    scoring.score_replies = _alone(scoring.score_replies, scoring.Ranks)


def _alone(function: Callable, ranks_class: type) -> Callable:
    def only_this_rank(argument: Any) -> Any:
        return ranks_class(alone=True) if isinstance(argument, ranks_class) else argument

    @wraps(function)
    def call_alone(*args: Any, **kwargs: Any) -> Any:
        return function(*map(only_this_rank, args), **{key: only_this_rank(x) for key, x in kwargs.items()})

    return call_alone
