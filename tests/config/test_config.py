import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchft import Config, ConfigError
from torchft.cli.main import COMMANDS, main
from torchft.cli.options import split_overrides
from torchft.config.config import shipped_configs
from torchft.config.keys import all_keys

MINIMAL = '[model]\nsource = "org/name"\n\n[data]\ntrain = "chats.jsonl"\n'


@pytest.fixture
def load(tmp_path):
    def load(text=MINIMAL, overrides=None, encoding="utf-8"):
        (tmp_path / "job.toml").write_bytes(text.encode(encoding))
        return Config.from_toml(tmp_path / "job.toml", overrides)

    return load


def test_inputs_are_relative_to_the_file_and_the_rest_to_the_working_directory(load, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    config = load(overrides={"data.eval": "held_out.jsonl"})
    assert config.data.train == str(tmp_path / "chats.jsonl")
    assert config.data.eval == str(tmp_path / "elsewhere/held_out.jsonl")
    assert config.run.dir == str(tmp_path / "elsewhere/runs/job")
    assert config.model.source == "org/name"


def test_a_folder_beside_the_file_wins_over_a_hub_name(load, tmp_path):
    (tmp_path / "org/name").mkdir(parents=True)
    assert load().model.source == str(tmp_path / "org/name")


def test_an_adapter_is_on_only_when_named(load):
    assert load().adapter is None
    assert load(MINIMAL + "[adapter]\n").adapter.rank == 16
    assert load(overrides={"adapter.rank": 4}).adapter.rank == 4
    assert load(MINIMAL + "[adapter]\nrank = 4\n", {"adapter": None}).adapter is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[train]\nepoch = 2", "train.epoch. Did you mean train.epochs"),
        ("[train]\nlr = 1e-4", "Did you mean optimizer.lr"),
        ("[train]\nlearning_rate = 1e-4", "Did you mean optimizer.lr"),
        ("[Train]\nEpochs = 2", "Did you mean train.epochs"),
        ("[adaptor]", r"Did you mean \[adapter\]"),
        ("[schedule]\nkind = 'cosin'", "schedule.kind = 'cosin'.*Did you mean 'cosine'"),
        ("[adapter]\ntargets = ['qproj']", "adapter.targets.*Did you mean 'q_proj'"),
        ("[train]\nepochs = 0", "train.epochs = 0.*greater than 0"),
        ("[train]\nepochs = true", "train.epochs = True.*integer"),
        ("[optimizer]\nlr = nan", "optimizer.lr.*finite"),
        ("prompt = '{a}'", "data.prompt and data.completion"),
        ("[train\n", "job.toml.*line 6"),
    ],
)
def test_a_mistake_is_named_with_its_mend(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(MINIMAL + text)


def test_required_keys_are_named():
    with pytest.raises(ConfigError, match=r"(?s)run\.dir is required.*model\.source is required"):
        Config.from_dict({})


def test_a_file_saved_on_windows_reads_the_same(load):
    assert load(MINIMAL.replace("\n", "\r\n"), encoding="utf-8-sig") == load()
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        load(encoding="utf-16")


@pytest.mark.parametrize(
    ("words", "value"),
    [
        (["--optimizer.lr", "1e-4"], 1e-4),
        (["--train.steps=7"], 7),
        (["--train.steps", "none"], None),
        (["--parallel.recompute", "none"], "none"),
        (["--run.dir", "2024"], "2024"),
        (["--data.prompt", "[INST] {question}"], "[INST] {question}"),
        (["--data.train", '["a", "b"]'], ["a", "b"]),
        (["--data.train", "[ab].jsonl"], ["[ab].jsonl"]),
        (["--adapter.also_train", "lm_head,norm"], ["lm_head", "norm"]),
        (["--eval.prompts", "Hello, there"], ["Hello, there"]),
        (["--profile.steps", "3"], [3]),
        (["--data.shuffle", "False"], False),
        (["--run.allow-changes"], True),
    ],
)
def test_command_line_values(words, value):
    overrides, others = split_overrides(["train", *words, "--config", "x"])
    assert list(overrides.values()) == [value]
    assert others == ["train", "--config", "x"]


def test_an_inline_table_may_have_several_lines(load):
    """This is TOML 1.1, which tomllib does not read."""
    config = load('model.source = "a/b"\ndata.train = "c"\nmodel.template_args = {\n  think = false,\n}')
    assert config.model.template_args == {"think": False}


def test_a_written_config_keeps_tables_and_cannot_command_a_terminal(load):
    values = {
        "model.template_args": {"a.b": [{"c": "\x9b"}], "unset": None},
        "adapter.rank_pattern": {"q": 2},
    }
    config = load(overrides=values | {"data.train": ["a.csv", "b.csv"]})
    assert "\x9b" not in config.to_toml()
    again = load(config.to_toml())
    assert again.model.template_args == {"a.b": [{"c": "\x9b"}]}
    assert (again.data, again.adapter) == (config.data, config.adapter)


@given(st.text(st.characters(codec="utf-8"), min_size=1), st.floats(0, 1))
def test_the_written_config_reads_back(tmp_path_factory, text, rate):
    folder = tmp_path_factory.mktemp("run")
    config = Config.from_toml("debug.toml", {"run.dir": folder, "data.system": text, "optimizer.lr": rate})
    (folder / "config.toml").write_text(config.to_toml(), encoding="utf-8", newline="")
    (folder / "status.json").touch()
    assert Config.from_toml(folder / "config.toml") == config


@pytest.mark.parametrize("file", sorted(shipped_configs().glob("*.toml")), ids=lambda file: file.name)
def test_shipped_configs_are_found_by_name(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Config.from_toml(file.name).run.dir == str(tmp_path / "runs" / file.stem)


def test_a_mistake_exits_with_2_and_one_line(capsys):
    assert main(["train", "--config", "debug.toml", "--lr", "1"]) == 2
    assert capsys.readouterr().err == "error: unknown config key lr. Did you mean optimizer.lr?\n"


def test_help_documents_every_key_and_needs_no_torch():
    script = (
        "import contextlib, sys; from torchft.cli.main import main\n"
        f"for command in {list(COMMANDS)}:\n"
        "    with contextlib.suppress(SystemExit): main([command, '--help'])\n"
        "assert main(['train', '--config', 'debug.toml', '--train.epochs', '0']) == 2\n"
        "assert 'torch' not in sys.modules"
    )
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert [key for key in all_keys() if f"--{key} " not in shown] == []


@pytest.mark.parametrize("flag", ["all-linear", '["all-linear"]'])
def test_all_linear_means_every_projection(flag):
    config = Config.from_toml("debug.toml", split_overrides(["--adapter.targets", flag])[0])
    assert (
        len(config.adapter.targets)
        == 7
        == len(config.replace({"adapter.targets": "all-linear"}).adapter.targets)
    )


@pytest.mark.parametrize("text", ["{ enable_thinking = false }", '{"enable_thinking": false}'])
def test_a_table_on_the_command_line(text):
    config = Config.from_toml("debug.toml", split_overrides(["--model.template_args", text])[0])
    assert config.model.template_args == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("text", "targets"),
    [
        ("q_proj,v_proj", ["q_proj", "v_proj"]),
        ("[q_proj, v_proj]", ["q_proj", "v_proj"]),
        (r".*\.\d{1,2}\.mlp\.up_proj", [r".*\.\d{1,2}\.mlp\.up_proj"]),
    ],
)
def test_a_comma_separates_targets_but_not_in_a_regular_expression(text, targets):
    overrides, _ = split_overrides(["--adapter.targets", text])
    assert Config.from_toml("debug.toml", overrides).adapter.targets == targets


@pytest.mark.parametrize(
    "names",
    [["exact_match", "contains"], ["contains", "/s.py:f", "/t.py:g"], ["/a,b/s.py:f", "valid_json"]],
)
def test_commas_separate_scorers(names):
    overrides, _ = split_overrides(["--eval.metrics", ", ".join(names)])
    assert Config.from_toml("debug.toml", overrides).eval.metrics == names
