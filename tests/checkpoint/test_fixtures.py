"""Runs of format 1, as version 0.1.0 wrote them, which every later one must open, resume and export."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.runs import logged, train
from torchft import CheckpointError, Config, export
from torchft.checkpoint.reader import TensorReader
from torchft.checkpoint.store import find_checkpoint
from torchft.cli.main import main
from torchft.config.config import read_toml
from torchft.config.keys import flatten

FOLDER = Path(__file__).parent / "fixtures" / "format-1"
WRITTEN_IN = "/tmp/format-1"
ADAPTER_RUN = {"progress", "adapter", "optimizer"}
PARTS = {
    "full": {"progress", "model", "optimizer"},
    "full-weights-only": {"progress", "model"},
    "adapter": ADAPTER_RUN,
    "adapter-weights-only": {"progress", "adapter"},
    "adapter-dpo-fp16": ADAPTER_RUN | {"objective", "scaler"},
    "lora-added-token": ADAPTER_RUN,
    "dpo-default-lr": ADAPTER_RUN | {"objective"},
    "kto": ADAPTER_RUN | {"objective", "train_mismatched_objective"},
    "grpo": ADAPTER_RUN,
    "distill": ADAPTER_RUN,
    "muon": ADAPTER_RUN,
    "adamw8bit": ADAPTER_RUN,
    "best": ADAPTER_RUN,
    "mirror": ADAPTER_RUN,
}
for_each_kind = pytest.mark.parametrize("kind", PARTS)


def expected(kind):
    return json.loads((FOLDER / kind / "expected.json").read_text())


def digest(tensor):
    return hashlib.sha256(tensor.view(torch.uint8).numpy()).hexdigest()


def moved_config(kind, overrides):
    """The run's config.toml, with its inputs where they are now."""
    stored = json.dumps(flatten(read_toml(FOLDER / kind / "config.toml")))
    return Config.from_dict(json.loads(stored.replace(WRITTEN_IN, str(FOLDER))), overrides)


@for_each_kind
def test_it_opens(kind):
    checkpoint = find_checkpoint(FOLDER / kind)
    checkpoint.verify()
    assert (checkpoint.manifest.format, checkpoint.step, set(checkpoint.parts)) == (1, 3, PARTS[kind])
    reader = TensorReader(checkpoint, "model" if "model" in PARTS[kind] else "adapter")
    assert {name: digest(reader.read(name)) for name in reader.shapes} == expected(kind)["sha256"]


@pytest.mark.slow
@for_each_kind
def test_it_resumes(kind, tmp_path):
    run = tmp_path / "run"
    overrides = {"run.dir": run}
    if kind == "mirror":  # onto an empty disk
        overrides["checkpoint.mirror"] = shutil.copytree(FOLDER / kind, tmp_path / "mirror")
    else:
        shutil.copytree(FOLDER / kind, run)
    if kind == "dpo-default-lr":  # as its user wrote it
        overrides["optimizer.lr"] = None
    if kind == "grpo":  # its checkpoint.init_from has moved
        overrides["run.allow_changes"] = True
    config = moved_config(kind, overrides)
    comparable = 6
    if "optimizer" not in PARTS[kind]:
        with pytest.raises(CheckpointError, match="missing_optimizer"):
            train(config)
        # Step 4's loss comes before the fresh optimizer's first update.
        config, comparable = config.replace({"checkpoint.missing_optimizer": "reset"}), 4
    assert [metrics.step for metrics in train(config)] == [4, 5, 6]
    tolerance = 2e-3 if "scaler" in PARTS[kind] else 1e-5
    losses = expected(kind)["losses"][:comparable]
    assert logged(run)[:comparable] == pytest.approx(losses, rel=tolerance, abs=1e-6)


@for_each_kind
def test_it_exports(kind, tmp_path):
    assert (
        main(["export", str(FOLDER / kind), "--to", str(tmp_path), f"--model.source={FOLDER / 'model'}"]) == 0
    )
    (file,) = tmp_path.glob("*.safetensors")
    exported = {name.removeprefix("base_model.model."): one for name, one in load_file(file).items()}
    suffix = ".weight" if "adapter" in PARTS[kind] else ""
    if kind == "lora-added-token":  # the base lacks that token's row, so the frozen matrix goes along
        assert exported.pop("lm_head.weight").equal(exported.pop("model.embed_tokens.weight"))
    assert {name.removesuffix(suffix): digest(one) for name, one in exported.items()} == expected(kind)[
        "sha256"
    ]


def test_the_weights_of_a_best_step_are_found_and_exported(tmp_path):
    best, wanted = find_checkpoint(FOLDER / "best", best=True), expected("best")["best"]
    assert (best.step, best.score, best.summary.resumable) == (wanted["step"], wanted["eval_loss"], False)
    export(FOLDER / "best", tmp_path, best=True, overrides={"model.source": FOLDER / "model"})
    exported, reader = load_file(tmp_path / "adapter_model.safetensors"), TensorReader(best, "adapter")
    assert set(map(digest, exported.values())) == {digest(reader.read(name)) for name in reader.shapes}
