"""The seams that let a feature land in one room."""

import ast
import gc
import inspect
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import torchft
from tests.support import post_training as data
from tests.support.runs import tiny_config
from torchft import Config, EarlyStopping, Trainer
from torchft.train.resolve import resolve

PACKAGE = Path(torchft.__file__).parent
MODULES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}


def imported_by(file):
    """The package's modules that a file imports anywhere: in functions, and under TYPE_CHECKING, too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom) and node.module in MODULES:
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULES else node.module


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: set(imported_by(file)) for name, file in MODULES.items()}
    assert "torchft.train.resolve" in graph["torchft.train.trainer"]
    assert set(TopologicalSorter(graph).static_order()) == MODULES.keys()  # it raises at a circle


def test_only_the_objectives_and_the_config_know_grpo_by_name():
    knowing = {name for name, file in MODULES.items() if "grpo" in file.read_text().lower()}
    assert {name.split(".")[1] for name in knowing} == {"objectives", "config"}


@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        ({"adapter.rank": 2, "model.add_tokens": ["<a>"]}, {"train_data": data.CHATS}),
        pytest.param({"train.objective": "kto"}, {"train_data": data.LABELLED[1:5]}, marks=pytest.mark.slow),
        pytest.param(
            data.GRPO | {"grpo.beta": 0.1},
            {"train_data": data.PROMPTS, "eval_data": data.PROMPTS[:1], "rewards": [data.length]}
            | {"callbacks": [EarlyStopping()]},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_only_resolve_changes_a_config_and_a_run_keeps_one(tmp_path, monkeypatch, overrides, options):
    config = tiny_config(tmp_path, None, overrides | {"train.steps": 2})
    changed_in = []

    def watched(method):
        def change(*args, **kwargs):
            frame = caller = inspect.currentframe().f_back
            while frame and frame.f_code is not resolve.__code__:
                frame = frame.f_back
            changed_in.append("resolve" if frame else caller.f_code.co_qualname)
            return method(*args, **kwargs)

        return change

    monkeypatch.setattr(Config, "replace", watched(Config.replace))
    monkeypatch.setattr(Config, "model_copy", watched(Config.model_copy))
    for _ in "new", "resumed":
        with Trainer(config, **options) as trainer:
            next(trainer.steps())
            gc.collect()
            alive = [x for x in gc.get_objects() if type(x) is Config and x.run.dir == config.run.dir]
            saved = trainer._resolved.saved  # a resumed run also has the record that it was compared with
            known = {id(config), id(trainer.config), id(saved and saved.config)}
            assert [each for each in alive if id(each) not in known] == []
        del trainer, alive, saved
    assert set(changed_in) == {"resolve"}
