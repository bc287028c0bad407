import shlex

import pytest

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
