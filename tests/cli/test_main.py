"""What all commands do with slips of the hand."""

import io
import sys

import pytest

from torchft.cli import data
from torchft.cli.main import main


@pytest.mark.parametrize(
    ("word", "fix"), [("my.toml", "--config my.toml"), ("optimizer.lr=1e-4", "--optimizer.lr=1e-4")]
)
def test_other_trainers_habits_get_the_right_spelling(capsys, word, fix):
    assert main(["data", word]) == 2
    assert f"Write {fix}" in capsys.readouterr().err


def test_ctrl_c_leaves_no_traceback_and_waits_for_no_thread(monkeypatch):
    def interrupted(args):
        raise KeyboardInterrupt

    monkeypatch.setattr(data, "load_config", interrupted)
    monkeypatch.setattr(sys, "argv", ["torchft", "data"])
    forced_codes = []
    monkeypatch.setattr("torchft.cli.main.exit_within", lambda seconds, code: forced_codes.append(code))
    assert main() == 130
    assert forced_codes == [130]


def test_an_ascii_terminal_gets_escapes(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown := io.BytesIO(), "ascii", write_through=True))
    assert main(["data", "--config", "debug.toml"]) == 0
    assert rb"\u27e6supervised" in shown.getvalue()
