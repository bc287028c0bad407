"""Tiny runs through the real Trainer."""

from harness.runs import assert_same_run, logged, saved_tensors, status
from tests.support.ranks import run_ranks
from torchft import Config, Trainer
from torchft.checkpoint.store import find_checkpoint

__all__ = ["assert_same_run", "edit_manifest", "logged", "saved_tensors", "status", "tiny_config", "train"]


def tiny_config(run_dir, source=None, overrides=None):
    """debug.toml for 4 steps with no evaluation or export; with `source`, on that folder's weights."""
    base = {"run.dir": str(run_dir), "train.steps": 4, "data.eval": None, "export.final": False}
    if source:
        base |= {"model.source": str(source), "model.init": "pretrained"}
    return Config.from_toml("debug.toml", base | (overrides or {}))


def train(config, ranks=1, stop_at=None, **options):
    """The metrics of the steps taken now: in this process, or in `ranks` new ones."""
    if ranks > 1:
        return run_ranks(ranks, lambda: train(config, 1, stop_at, **options), join=False)[0]
    taken = []
    with Trainer(config, **options) as trainer:
        for metrics in trainer.steps():
            taken.append(metrics)
            if metrics.step == stop_at:
                trainer.request_stop()
    return taken


def edit_manifest(run_dir, change):
    checkpoint = find_checkpoint(run_dir)
    change(checkpoint.manifest)
    (checkpoint.path / "manifest.json").write_bytes(checkpoint.manifest.to_bytes())
