"""Credentials are not printed, copies of private data stay private, and only code that is named is run."""

import json
import os
import stat
import tempfile
from pathlib import Path

import pytest

from tests.support.data import write_jsonl
from tests.support.runs import tiny_config, train
from torchft.cli.main import main
from torchft.launcher.exit_codes import report_error
from torchft.permissions import is_public
from torchft.urls import hide_credentials

RECORDS = [{"prompt": f"Patient {number}?", "completion": "ill"} for number in range(4)]
SCORED = {"train.steps": 1, "train.global_batch_size": 2, "eval.max_tokens": 4, "eval.prompts": []}
GRPO = {"train.objective": "grpo", "grpo.max_tokens": 2, "grpo.generations": 2}


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("for url 'http://me:p%40ss@hub:80/api'", "for url 'http://hub:80/api'"),
        ("https://token@hub/a and s3://key:a/b@c@bucket/run", "https://hub/a and s3://bucket/run"),
        ("cannot read https://host/a.jsonl?sig=x&n=1: no", "cannot read https://host/a.jsonl: no"),
        ("no file /home/https:/me:pass@host/a", "no file /home/https:/host/a"),
        ("hf://datasets/me/set@main/part?.jsonl", "hf://datasets/me/set@main/part?.jsonl"),
        ("abfs://container@account/run, me@host", "abfs://container@account/run, me@host"),
    ],
)
def test_a_message_keeps_all_of_a_url_but_its_credentials(text, shown):
    assert hide_credentials(text) == shown


def test_a_crashs_traceback_has_no_password(capsys):
    assert report_error(OSError("cannot reach https://me:SECRET@127.0.0.1/judge")) == 1
    said = capsys.readouterr().err
    assert "OSError: cannot reach https://127.0.0.1/judge" in said and "SECRET" not in said


@pytest.mark.parametrize("key", ["data.train", "model.source", "model.chat_template", "adapter.init_from"])
def test_a_url_in_a_key_is_refused_without_its_password(capsys, key):
    assert main(["data", "--config", "debug.toml", f"--{key}", "https://me:SECRET@127.0.0.1/a"]) == 2
    said = capsys.readouterr().err
    assert "127.0.0.1/a" in said and "SECRET" not in said


@pytest.mark.parametrize("flag", ["--run.dir", "--data.cache_dir", "--to"])
def test_a_url_does_not_become_a_folder(tiny_model, tmp_path, monkeypatch, capsys, flag):
    monkeypatch.chdir(tmp_path)
    command = ["export", str(tiny_model)] if flag == "--to" else ["train", "--config", "debug.toml"]
    assert main([*command, flag, "s3://key:SECRET@bucket/a"]) == 2
    assert "s3://bucket/a is a URL" in capsys.readouterr().err and not list(tmp_path.glob("s3*"))


@pytest.fixture
def open_folder():
    """A folder that every user can enter, which pytest's own are not."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)
    os.umask(umask)


def readable_by_all(folder):
    """The first part of the path of each file that is."""

    def passable(file):
        return all(each.stat().st_mode & stat.S_IXOTH for each in file.parents)

    files = [file for file in folder.rglob("*") if file.is_file() and file.stat().st_size and passable(file)]
    return {file.relative_to(folder).parts[0] for file in files if file.stat().st_mode & stat.S_IROTH}


@pytest.mark.parametrize(
    ("folder_mode", "mode", "public"), [(0o755, 0o644, True), (0o755, 0o640, False), (0o750, 0o644, False)]
)
def test_data_is_public_only_if_everyone_can_reach_and_read_it(open_folder, folder_mode, mode, public):
    (open_folder / "data").mkdir(folder_mode)
    (open_folder / "data/a.jsonl").touch(mode)
    (open_folder / "link").symlink_to(open_folder / "data/a.jsonl")
    assert is_public(open_folder / "data/a.jsonl") == is_public(open_folder / "link") == public


@pytest.mark.slow
def test_copies_are_no_more_readable_than_the_data(open_folder):
    data, run = write_jsonl(open_folder / "data.jsonl", RECORDS), open_folder / "run"
    settings = SCORED | GRPO | {"data.train": str(data), "data.eval_fraction": 0.5}
    settings |= {"grpo.rewards": ["exact_match"], "data.cache_dir": str(run / "cache")}
    copies = {"cache", "evals", "rollouts.jsonl", "scored.jsonl"}
    for steps, mode, expected in (1, 0o644, copies), (2, 0o600, set()):
        data.chmod(mode)
        train(tiny_config(run, None, settings | {"train.steps": steps}))
        assert main(["eval", str(run), "--data", str(data), "--to", str(run / "scored.jsonl")]) == 0
        assert readable_by_all(run) & copies == expected


@pytest.mark.slow
@pytest.mark.parametrize(("key", "figure"), [("eval.metrics", "eval_mine"), ("grpo.rewards", "eval_reward")])
def test_eval_runs_only_code_that_its_command_names(tmp_path, capsys, key, figure):
    mark, scorer, run = tmp_path / "ran", tmp_path / "scorer.py", tmp_path / "run"
    scorer.write_text(f"open({str(mark)!r}, 'w').close()\ndef mine(reply, record):\n    return 1.0\n")
    data = str(write_jsonl(tmp_path / "data.jsonl", RECORDS))
    settings = SCORED | {"data.train": data, "data.eval_fraction": 0.5, key: ["contains", f"{scorer}:mine"]}
    train(tiny_config(run, None, settings | (GRPO if key == "grpo.rewards" else {})))

    for words in [], [f"--{key}", f"{scorer}:mine"], ["--config", str(run / "config.toml")]:
        mark.unlink(missing_ok=True)
        capsys.readouterr()
        assert main(["eval", str(run), "--data", data, "--json", *words]) == 0
        figures = json.loads(capsys.readouterr().out)
        assert mark.exists() == (figure in figures) == bool(words)
        if not words:
            assert ("eval_contains" in figures) == (key == "eval.metrics")
