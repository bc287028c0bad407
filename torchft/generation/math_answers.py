"""Comparing mathematical answers, by math-verify in a process of its own: see math_worker.py."""

import atexit
import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from decimal import Decimal
from functools import cache

from torchft.errors import TorchftError
from torchft.generation import math_worker
from torchft.generation.answers import final_answer, is_prose, last_box, unwrap_latex_text
from torchft.generation.written_numbers import plain_number

logger = logging.getLogger("torchft")

CPU_SECONDS = 5.0  # for one comparison

_ANSWER_IS = re.compile(r"answer(?: is:?|:)", re.IGNORECASE)
_DECORATION = re.compile(r"\s|\\?\$|\\[()\[\],;! ]|\\left|\\right|\.$")
_SCIENTIFIC = re.compile(r"-?\d+(\.\d+)?[eE][-+]?\d{1,2}")
_BASE = re.compile(r"\d_\{?(\d+)\}?$")


def same_math(reply: str, reference: str) -> bool:
    r"""Return whether the reply's final answer has the reference's value, as 0.5 has that of \frac{1}{2}."""
    given = _as_text(reply)
    expected = _as_text(reference)
    if not given or not expected:
        return False
    if given == expected:
        return True
    if _is_words(final_answer(reference)):
        last_formula = re.findall(r"\$([^$]+)\$", final_answer(reply))[-1:]
        return any(_as_text(text).casefold() == expected.casefold() for text in [reply, *last_formula])
    bases = {base[1] for base in map(_BASE.search, (given, expected)) if base}
    if len(bases) > 1:  # math-verify drops the base of 52_8
        return False
    # The reply keeps all its boxes, which math-verify reads as a set where "and" or "or" joins them.
    marked = reply if last_box(reply) else _boxed_if_formula(final_answer(reply))
    return _verifier(os.getpid()).is_equal(marked, _boxed_if_formula(final_answer(reference)))


def _is_words(answer: str) -> bool:
    """Return whether an answer is words, which are compared as text, and not a value.

    To math-verify "east" equals "seat", and "May 18, 2018" is a number.
    """
    words = unwrap_latex_text(answer)
    if not is_prose(words) or re.search(r"[$\\]", words):
        return False
    if not re.search(r"\d", words):
        return True
    return is_prose(_ANSWER_IS.split(answer)[-1]) and plain_number(answer) is None


def _as_text(text: str) -> str:
    """Return a text's final answer without its spaces, delimiters and other layout."""
    answer = _ANSWER_IS.split(final_answer(text))[-1]
    return _DECORATION.sub("", unwrap_latex_text(answer).strip())


def _boxed_if_formula(answer: str) -> str:
    r"""Put an answer that is a formula in `\boxed{...}`, and leave prose as it is.

    math-verify finds LaTeX only between delimiters. Without them it would read 3 out of 3\sqrt{2}.
    """
    for candidate in answer, _ANSWER_IS.split(answer)[-1]:
        if not is_prose(candidate):
            formula = re.sub(r"(?<!\\)(?:\$|\\[()\[\]])", "", candidate).strip().removesuffix(".")
            if _SCIENTIFIC.fullmatch(formula):  # as a column of floats gives it. To LaTeX, e is Euler's
                formula = f"{Decimal(formula):f}"
            return rf"\boxed{{{formula}}}"
    return answer


class _Verifier:
    """A `_Verifier` owns the worker process, which starts when first needed. Threads take turns with it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self._end)

    def is_equal(self, reply: str, answer: str) -> bool:
        """Ask the worker whether a reply has an answer's value. One that takes too long counts as wrong."""
        with self._lock:
            try:
                if result := self._ask(json.dumps([reply, answer])):
                    return bool(json.loads(result))
            except BaseException:
                self._end()  # or its late result would be taken for that of the next question
                raise
            code = self._end()
        if code != -signal.SIGPROF:
            raise TorchftError(f"the process of the scorer math ended with code {code}: see its output above")
        logger.warning("math took over %g s on a reply, which scores 0. It ends %r", CPU_SECONDS, reply[-60:])
        return False

    def _ask(self, question: str) -> str:
        """Send a line to the worker, and return the line that it answers, or "" if the worker has ended."""
        if self._process is None:
            # -P keeps this folder's modules from hiding others. In its own session it gets no Ctrl-C.
            self._process = subprocess.Popen(
                [sys.executable, "-P", math_worker.__file__, str(CPU_SECONDS)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            print(question, file=self._process.stdin, flush=True)
        return self._process.stdout.readline()

    def _end(self) -> int | None:
        """End the worker, and return its exit code."""
        process = self._process
        self._process = None
        if process is None:
            return None
        process.kill()
        with suppress(BrokenPipeError):
            process.communicate()
        return process.wait()


@cache
def _verifier(process_id: int) -> _Verifier:
    """Return a process's own verifier. A forked child must not share its parent's pipes."""
    return _Verifier()
