"""Checkpoints outlive our renamings and additions."""

import json
from dataclasses import dataclass, replace
from functools import reduce
from operator import getitem

import pytest
import torch

from tests.support.checkpoints import Combined
from tests.support.objectives import ROWS, Probe, width_of
from tests.support.runs import assert_same_run, edit_manifest, tiny_config, train
from torchft import CheckpointError, Trainer, export
from torchft.checkpoint.store import find_checkpoint
from torchft.formats.source import open_source
from torchft.model.args import ModelArgs, RopeScaling
from torchft.objectives import sft
from torchft.objectives.preference import PAIR_LOSSES, DPOObjective
from torchft.objectives.sft import SupervisedObjective
from torchft.optim import adamw
from torchft.run_metadata import RunMetadata

PAIRS = [{"prompt": f"{n}?", "chosen": "Yes", "rejected": "No"} for n in range(8)]


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_our_classes_can_be_renamed(tmp_path, monkeypatch, objective):
    config = tiny_config(tmp_path, None, {"train.objective": objective})
    data = {"train_data": PAIRS} if objective == "dpo" else {}
    train(config, stop_at=1, **data)
    stored = json.dumps(find_checkpoint(tmp_path).manifest.model_dump())
    for module, kind in [(sft, SupervisedObjective), (adamw, adamw.AdamW)]:
        assert kind.__name__ not in stored
        monkeypatch.setattr(module, kind.__name__, type("Renamed", (kind,), {}))
    assert DPOObjective.__name__ not in stored
    monkeypatch.setitem(PAIR_LOSSES, "sigmoid", type("Renamed", (DPOObjective,), {}))
    assert len(train(config, **data)) == 3


@pytest.mark.slow
def test_fields_that_are_newer_than_a_checkpoint_take_their_defaults(tmp_path, monkeypatch):
    def as_if_older(manifest):
        del manifest.metadata["model"]["qk_norm"], manifest.metadata["kernels"]
        del (
            manifest.metadata["layout"]["asked"]["cpu_offload"],
            manifest.metadata["config"]["parallel"]["cpu_offload"],
        )
        del manifest.parts["progress"]["skipped_steps"], manifest.parts["progress"]["best_eval_loss"]

    options = {"train.micro_batch_tokens": None, "adapter.dropout": 0.1}
    with monkeypatch.context() as earlier:
        earlier.setattr("torchft.memory.planner._CPU_TOKENS", (256,))
        train(tiny_config(tmp_path / "whole", None, options))
        train(tiny_config(tmp_path / "resumed", None, options), stop_at=2)
    edit_manifest(tmp_path / "resumed", as_if_older)
    train(tiny_config(tmp_path / "resumed", None, options))
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")


def test_a_new_rope_field_leaves_a_model_what_it_was(tmp_path, tiny_model):
    @dataclass(frozen=True)
    class NewerScaling(RopeScaling):
        attention_factor: float = 1.0

    @dataclass(frozen=True)
    class NewerArgs(ModelArgs):
        rope_scaling: NewerScaling | None = None

    class NewerMetadata(RunMetadata):
        model: NewerArgs

    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_positions": 64}
    train(tiny_config(tmp_path, tiny_model), stop_at=1)
    edit_manifest(tmp_path, lambda manifest: manifest.metadata["model"].update(rope_scaling=scaling))
    args = NewerArgs(**vars(open_source(str(tiny_model)).args))
    assert NewerMetadata.of(find_checkpoint(tmp_path)).model == replace(
        args, rope_scaling=NewerScaling(**scaling)
    )


@pytest.mark.parametrize("path", [("config", "train"), ("model",), ("base",)])
def test_a_later_versions_setting_asks_for_an_upgrade(tmp_path, path):
    train(tiny_config(tmp_path / "run"), stop_at=1)
    edit_manifest(
        tmp_path / "run", lambda manifest: reduce(getitem, path, manifest.metadata).update(teleport=True)
    )
    with pytest.raises(CheckpointError, match=rf"{path[-1]}\.teleport.*Upgrade"):
        Trainer(tiny_config(tmp_path / "run"))
    with pytest.raises(CheckpointError, match="Upgrade"):
        export(tmp_path / "run", tmp_path / "out")


def test_an_objective_whose_parameters_had_no_optimizer_state_resumes(tmp_path, tiny_model):
    config, before = tiny_config(tmp_path, tiny_model), Probe(width_of(tiny_model)).requires_grad_(False)
    train(config, stop_at=2, train_data=ROWS, objective=before)
    assert len(train(config, train_data=ROWS, objective=(after := Probe(width_of(tiny_model), seed=1)))) == 2
    assert after.unused.weight.equal(before.unused.weight) and not after.probe.weight.equal(
        before.probe.weight
    )


def combined(groups):
    return Combined(torch.optim.AdamW(groups[:1]), torch.optim.SGD(groups[1:], momentum=0.9))


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_optimizer_of_inner_optimizers_resumes_exactly(tmp_path, ranks):
    train(tiny_config(tmp_path / "whole"), ranks, optimizer=combined)
    for stop_at in 2, None:
        train(tiny_config(tmp_path / "resumed"), ranks, stop_at, optimizer=combined)
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")


@pytest.mark.slow
def test_a_checkpoint_without_the_inner_optimizers_counts_as_one_without_an_optimizer(tmp_path):
    train(tiny_config(tmp_path), stop_at=2, optimizer=combined)
    edit_manifest(tmp_path, lambda manifest: manifest.parts["optimizer"].pop("inner"))
    with pytest.raises(CheckpointError, match="missing_optimizer"):
        train(tiny_config(tmp_path), optimizer=combined)
    reset = tiny_config(tmp_path, None, {"checkpoint.missing_optimizer": "reset"})
    assert len(train(reset, optimizer=combined)) == 2


@pytest.mark.slow
def test_a_checkpoint_that_does_not_say_which_layers_slide_can_start_a_run_and_resume(tmp_path, family):
    source = family("qwen3")
    assert open_source(str(source)).args.sliding_layers == (1,)
    cut = {"data.overlong": "truncate"}  # to this model's short context
    config = tiny_config(tmp_path / "old", source, cut)
    train(config, stop_at=3)
    edit_manifest(tmp_path / "old", lambda manifest: manifest.metadata["model"].pop("sliding_layers"))
    start = {"checkpoint.init_from": str(tmp_path / "old")}
    started = train(tiny_config(tmp_path / "new", source, cut | start))
    assert len(started) == 4 and [metrics.step for metrics in train(config)] == [4]
