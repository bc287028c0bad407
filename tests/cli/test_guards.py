"""Nothing of the user's is overwritten, and odd input gives a message."""

import errno
import fcntl
import sys

import pytest

from tests.support.ranks import run_ranks
from tests.support.runs import status, tiny_config, train
from torchft.cli.main import main
from torchft.tokenizer.tokenizer import Tokenizer


@pytest.mark.parametrize(
    "other", ["checkpoints/step-100/model.pt", "checkpoints/manifest.json", "status.json"]
)
def test_another_trainers_folder_is_left_alone(tmp_path, capsys, other):
    files = {
        "config.toml": "# mine\n" + tiny_config(tmp_path).to_toml(),
        "metrics.jsonl": "{}\n",
        other: "{}",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert main(["train", "--config", str(tmp_path / "config.toml"), "--run.dir", str(tmp_path)]) == 2
    assert "is not a run" in capsys.readouterr().err
    assert {str(x.relative_to(tmp_path)): x.read_text() for x in tmp_path.rglob("*") if x.is_file()} == files


@pytest.mark.parametrize("lose", [lambda file: file.unlink(), lambda file: file.write_text("")])
def test_a_run_that_lost_its_status_is_still_a_run(tmp_path, lose):
    train(config := tiny_config(tmp_path), stop_at=1)
    lose(tmp_path / "status.json")
    assert len(train(config)) == 3


def test_a_column_name_cannot_command_the_terminal(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("\x1b]0;title\x07,\x9b2J\na,b\n")
    for command in ("data", "train"):
        words = ["--config", "debug.toml", "--run.dir", str(tmp_path / "run")]
        assert main([command, *words, "--data.train", str(tmp_path / "a.csv")]) == 2
        said = capsys.readouterr().err
        assert r"\x1b]0;title" in said and not {"\x1b", "\x07", "\x9b"} & set(said)


def test_a_folders_name_cannot_command_the_terminal(tiny_model, tmp_path, capsys):
    folder = str(tmp_path / "out\x1b[31m")
    for words in (["export", str(tiny_model), "--to", folder], ["cache", "--dir", folder]):
        assert main(words) == 0
        said = capsys.readouterr().out
        assert r"out\x1b[31m" in said and "\x1b" not in said


@pytest.mark.parametrize("terminal", [False, True])
def test_a_reply_cannot_command_the_terminal(tiny_model, capsys, monkeypatch, terminal):
    monkeypatch.setattr(Tokenizer, "decode", lambda *_: "\x1b[2J\x9b\x08é")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    assert main(["generate", str(tiny_model), "--prompt", "Hi", "--max-tokens", "1"]) == 0
    assert capsys.readouterr().out == r"\x1b[2J\x9b" + (r"\x08" if terminal else "\x08") + "é\n"


@pytest.mark.parametrize("depth", [300, 500, 5000])
@pytest.mark.parametrize("key", ["data.train", "model.template_args"])
def test_deep_nesting_is_refused(tmp_path, capsys, key, depth):
    value = "[" * depth + "]" * depth if key == "data.train" else "{a=" * depth + "1" + "}" * depth
    (tmp_path / "a.toml").write_text(f'model.source = "x"\n{key} = {value}')
    for words in (["--config", str(tmp_path / "a.toml")], ["--config", "debug.toml", f"--{key}", value]):
        assert main(["data", *words]) == 2
        assert capsys.readouterr().err.startswith("error: ")


@pytest.mark.parametrize(
    ("key", "value"),
    [("train.epochs", "1e15"), ("adapter.rank", "1000000000"), ("parallel.timeout_seconds", "1e308")],
)
def test_an_absurd_number_is_refused(tmp_path, capsys, key, value):
    assert main(["train", "--config", "debug.toml", "--run.dir", str(tmp_path), f"--{key}", value]) == 2
    assert key in capsys.readouterr().err


def test_a_run_without_an_end_in_sight_shows_its_steps(tmp_path):
    words = ["--train.steps", str(sys.maxsize), "--run.max_minutes", "1e-6"]
    assert main(["train", "--config", "debug.toml", "--run.dir", str(tmp_path), *words]) == 75


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_file_system_without_locks_works(tmp_path, monkeypatch, caplog, ranks):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def stop_and_resume():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(fcntl, "flock", refuse)
            config = tiny_config(tmp_path / "run", None, {"data.cache_dir": str(tmp_path / "cache")})
            train(config, stop_at=2), train(config)

    stop_and_resume() if ranks == 1 else run_ranks(ranks, stop_and_resume)
    assert status(tmp_path / "run")["state"] == "finished"
    assert ranks > 1 or "cannot be locked" in caplog.text
