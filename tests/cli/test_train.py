import os
import shlex
import subprocess
import sys

import pytest

from tests.support.runs import tiny_config
from torchft.cli.main import main


def test_the_command_that_a_finished_run_suggests_works(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    arguments = ["--config=debug.toml", "--train.steps=1", "--run.dir=my run", "--eval.max_tokens=1"]
    for _ in range(2):  # the second time it has finished already
        assert main(["train", *arguments, "--eval.prompts", "What's $5?"]) == 0
        *_, where, talk = capsys.readouterr().err.splitlines()
        assert where == "The Hugging Face model is in my run/export"
    command = shlex.split(talk[talk.index("generate") :])
    assert command == ["generate", "my run", "--prompt", "What's $5?"]
    assert main([*command, "--max-tokens=1"]) == 0


@pytest.mark.slow
def test_after_early_stopping_it_suggests_the_best_step(tmp_path, capsys):
    worsening = ["--optimizer.lr=0.5", "--eval.patience=1", "--eval.every_steps=1", "--eval.max_tokens=1"]
    assert main(["train", "--config=debug.toml", f"--run.dir={tmp_path}", *worsening]) == 0
    assert "--best" in shlex.split(capsys.readouterr().err.splitlines()[-1])


@pytest.mark.slow
def test_only_the_flag_lowers_how_many_checkpoints_a_run_keeps(tmp_path):
    settings = {"checkpoint.keep": 1, "checkpoint.every_steps": 1, "train.global_batch_size": 1}
    (tmp_path / "one.toml").write_text(tiny_config(tmp_path / "run", None, settings).to_toml())
    command = ["train", f"--config={tmp_path}/one.toml", f"--run.dir={tmp_path}/run"]
    for steps, flags, kept in [(2, ["--checkpoint.keep=9"], 2), (3, [], 3), (4, ["--checkpoint.keep=2"], 2)]:
        assert main([*command, f"--train.steps={steps}", *flags]) == 0
        assert len(os.listdir(tmp_path / "run/checkpoints")) == kept


def test_a_command_that_has_stopped_does_not_wait_for_a_scorers_thread():
    program = (
        "import threading, torchft.cli.main as cli; cli._SECONDS_TO_EXIT, cli._dispatch = 0.1, lambda _: 75; "
        "threading.Thread(target=threading.Event().wait).start(); cli.main()"
    )
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 75
