"""Runs of format 1, as the first release wrote them, which every later one must open, resume and export."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.runs import logged, train
from torchft import CheckpointError, Config
from torchft.checkpoint.reader import TensorReader
from torchft.checkpoint.store import find_checkpoint
from torchft.cli.main import main

FOLDER = Path(__file__).parent / "fixtures" / "format-1"
PARTS = {
    "full": {"progress", "model", "optimizer"},
    "full-weights-only": {"progress", "model"},
    "adapter": {"progress", "adapter", "optimizer"},
    "adapter-weights-only": {"progress", "adapter"},
    "adapter-dpo-fp16": {"progress", "adapter", "optimizer", "objective", "scaler"},
}
pytestmark = pytest.mark.parametrize("kind", PARTS)


def expected(kind):
    return json.loads((FOLDER / kind / "expected.json").read_text())


def digest(tensor):
    return hashlib.sha256(tensor.view(torch.uint8).numpy()).hexdigest()


def test_it_opens(kind):
    checkpoint = find_checkpoint(FOLDER / kind)
    checkpoint.verify()
    assert (checkpoint.manifest.format, checkpoint.step, set(checkpoint.parts)) == (1, 3, PARTS[kind])
    reader = TensorReader(checkpoint, "model" if "model" in PARTS[kind] else "adapter")
    assert {name: digest(reader.read(name)) for name in reader.shapes} == expected(kind)["sha256"]


def test_it_resumes(kind, tmp_path):
    run = shutil.copytree(FOLDER / kind, tmp_path / "run")
    data = FOLDER / ("dpo.jsonl" if "objective" in PARTS[kind] else "sft.jsonl")
    config = Config.from_toml(run / "config.toml", {"model.source": FOLDER / "model", "data.train": data})
    comparable = 6
    if "optimizer" not in PARTS[kind]:
        with pytest.raises(CheckpointError, match="missing_optimizer"):
            train(config)
        # Step 4's loss comes before the fresh optimizer's first update.
        config, comparable = config.replace({"checkpoint.missing_optimizer": "reset"}), 4
    assert [metrics.step for metrics in train(config)] == [4, 5, 6]
    tolerance = 2e-3 if "scaler" in PARTS[kind] else 1e-5
    assert logged(run)[:comparable] == pytest.approx(expected(kind)["losses"][:comparable], rel=tolerance)


def test_it_exports(kind, tmp_path):
    assert (
        main(["export", str(FOLDER / kind), "--to", str(tmp_path), f"--model.source={FOLDER / 'model'}"]) == 0
    )
    (file,) = tmp_path.glob("*.safetensors")
    exported = {name.removeprefix("base_model.model."): one for name, one in load_file(file).items()}
    suffix = ".weight" if "adapter" in PARTS[kind] else ""
    assert {name.removesuffix(suffix): digest(one) for name, one in exported.items()} == expected(kind)[
        "sha256"
    ]
