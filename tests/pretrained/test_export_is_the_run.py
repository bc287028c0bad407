"""An export is the run's result: its best step after early stopping, and with all of its update."""

import json

import gguf
import pytest
import torch

from tests.support.models import write_tiny_model
from tests.support.reference import assert_same_bits, tensors_in
from tests.support.runs import logged, tiny_config, train
from torchft.checkpoint.store import find_checkpoint
from torchft.pretrained.export import export

SHORT = {
    "train.steps": 2,
    "train.global_batch_size": 2,
    "schedule.kind": "constant",
    "schedule.warmup_steps": 0,
}


def dtypes_in(folder):
    return {tensor.dtype for tensor in tensors_in(folder).values()}


@pytest.mark.slow
@pytest.mark.parametrize("on_best", [None, False])
def test_early_stopping_exports_the_best_step_once(tiny_model, tmp_path, on_best):
    worsening = {"train.steps": 50, "optimizer.lr": 0.5, "data.eval_fraction": 0.02, "eval.every_steps": 1}
    worsening |= {"eval.patience": 2, "eval.prompts": [], "export.final": True, "checkpoint.on_best": on_best}
    config = tiny_config(run := tmp_path / "run", tiny_model, SHORT | worsening)
    assert len(train(config)) == 2
    assert logged(run, "eval_loss")[1] < logged(run, "eval_loss")[2]
    assert find_checkpoint(run, best=True).step == 1
    assert_same_bits(tensors_in(run / "export"), tensors_in(export(run, tmp_path / "best", best=True)))
    written = (run / "export/config.json").stat().st_mtime_ns
    train(config)
    assert (run / "export/config.json").stat().st_mtime_ns == written


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({"optimizer.lr": 1e-6}, torch.float32),
        ({"optimizer.lr": 1e-6, "adapter.rank": 4}, torch.float32),
        ({"optimizer.lr": 1e-2}, torch.bfloat16),
        ({"optimizer.lr": 1e-6, "precision.policy": "bf16-mixed"}, torch.bfloat16),  # it saw rounded weights
    ],
)
def test_the_sources_dtype_is_kept_unless_it_would_erase_the_update(tmp_path, settings, dtype):
    source, run = write_tiny_model(tmp_path / "source", torch.bfloat16), tmp_path / "run"
    train(tiny_config(run, source, SHORT | {"precision.policy": "fp32"} | settings))
    folder = export(run, tmp_path / "default", merge=True)
    assert dtypes_in(folder) == {dtype}
    assert getattr(torch, json.loads((folder / "config.json").read_text())["dtype"]) == dtype
    assert dtypes_in(export(run, tmp_path / "asked", merge=True, dtype="bf16")) == {torch.bfloat16}
    types = {tensor.tensor_type.name for tensor in gguf.GGUFReader(export(run, tmp_path / "a.gguf")).tensors}
    assert ("F16" in types) == (dtype != torch.float32)


def test_without_the_base_nothing_is_rounded(tmp_path):
    source = write_tiny_model(tmp_path / "source", torch.bfloat16)
    train(tiny_config(tmp_path / "run", source, SHORT | {"precision.policy": "fp32", "train.steps": 1}))
    (source / "model.safetensors").unlink()
    assert dtypes_in(export(tmp_path / "run", tmp_path / "out")) == {torch.float32}
