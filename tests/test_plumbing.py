"""Plumbing is a library's call or one shared helper, and is not written out a second time."""

import ast
import re
import threading
import time
from pathlib import Path

import pytest

import torchft
from torchft.atomic_write import replacing
from torchft.errors import printable
from torchft.time_limit import call_with_time_limit

PACKAGE = Path(torchft.__file__).parent
SOURCES = {str(file.relative_to(PACKAGE)): file.read_text() for file in PACKAGE.rglob("*.py")}

# What gives each piece of plumbing away, and the only files that may have it.
HOMES = {
    "a file lock": (r"\bfcntl\b", set()),
    "a growing pause": (r"min\(\s*(2 \* \w+|\w+ \* 2),|pause \*=|sleep\(.*\*\*", set()),
    "a TOML writer": (r'def \w*toml\w*\(value|f"\[\{section\}\]"', set()),
    "a table of sizes": (r"[\"']GiB[\"']: ", set()),
    "a list of lazy names": (r"^\s*def __getattr__\(name", {"torch_private.py"}),
    "a staged file's name": (r"\}\.new[\"']", {"atomic_write.py"}),
    # One blocks its caller. The other is awaited, so that many of a user's calls can wait at once.
    "a call in a thread with a time limit": (
        r"\.set_exception\(error\)",
        {"time_limit.py", "generation/concurrency.py"},
    ),
    "a table of control characters": (r"(?i)[\\0]x9f|0xa0\b|range\(127, 160\)", {"errors.py"}),
    "a download from the hub": (r"\b(snapshot_download|repo_info)\b", {"hub_download.py"}),
}


@pytest.mark.parametrize("plumbing", HOMES)
def test_plumbing_has_at_most_one_home(plumbing):
    pattern, homes = HOMES[plumbing]
    assert {name for name, text in SOURCES.items() if re.search(pattern, text, re.MULTILINE)} == homes


def test_no_loop_sleeps_and_tries_again_by_hand():
    def retries(loop):
        catches = any(isinstance(node, ast.ExceptHandler) for node in ast.walk(loop))
        return catches and "time.sleep(" in ast.unparse(loop)

    trees = {name: ast.parse(text) for name, text in SOURCES.items() if "sleep" in text}
    loops = [(name, x) for name in trees for x in ast.walk(trees[name]) if isinstance(x, ast.While | ast.For)]
    assert loops and [name for name, loop in loops if retries(loop)] == []


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    file = tmp_path / "status.json"
    with replacing(file) as staged:
        staged.write_text("old")
        assert not file.exists()
    with pytest.raises(KeyboardInterrupt), replacing(file) as staged:
        staged.write_text("half")
        raise KeyboardInterrupt
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"status.json": "old"}


def test_a_time_limit_ends_a_silence_and_not_a_call_that_makes_progress():
    released = threading.Event()
    with pytest.raises(TimeoutError, match=r"no answer for 0\.01 s"):
        call_with_time_limit(released.wait, 0.01)

    polls = []

    def progress_at():
        polls.append(None)
        if len(polls) == 2:
            released.set()
        return time.monotonic() + 60

    assert call_with_time_limit(released.wait, 0.01, progress_at=progress_at) is True
    with pytest.raises(ZeroDivisionError):
        call_with_time_limit(lambda: 1 / 0, 60)


def test_control_characters_are_spelled_out_and_text_is_not():
    assert printable("é\t\n\r\x1b\x9b\u2028\udc80") == "é\t\n" + r"\r\x1b\x9b\u2028\udc80"
    assert printable("\r\x1b\x9b", escapes_only=True) == "\r" + r"\x1b\x9b"
