"""Reads and compares what runs have left in their directories."""

import json
from pathlib import Path

from torchft.checkpoint.reader import TensorReader
from torchft.checkpoint.store import find_checkpoint


def logged(run_dir, field="loss"):
    """Return a field's values in the run's metrics.jsonl, from the lines that have it."""
    lines = map(json.loads, (Path(run_dir) / "metrics.jsonl").read_text().splitlines())
    return [line[field] for line in lines if field in line]


def status(run_dir):
    return json.loads((Path(run_dir) / "status.json").read_text())


def saved_tensors(path):
    """Read every tensor of a run's newest checkpoint, by (part, name)."""
    checkpoint = find_checkpoint(path)
    readers = {part: TensorReader(checkpoint, part) for part in checkpoint.parts}
    return {(part, name): reader.read(name) for part, reader in readers.items() for name in reader.shapes}


def assert_same_run(one, other):
    """Assert that two runs have the same losses, weights and optimizer state, bit for bit."""
    assert logged(one) == logged(other) != []
    first, second = saved_tensors(one), saved_tensors(other)
    assert first.keys() == second.keys() and first
    assert [key for key in first if not first[key].equal(second[key])] == []
