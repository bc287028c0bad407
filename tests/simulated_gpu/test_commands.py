"""Real commands under `python -m simulated_gpu`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PYTEST = ["pytest", "-q", "-p", "no:cacheprovider"]


def simulate(*words, code=0):
    """What the command printed."""
    command = [sys.executable, "-m", "simulated_gpu", *map(str, words)]
    done = subprocess.run(command, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert done.returncode == code, done.stdout[-20000:]
    return done.stdout


def test_every_test_of_the_device_passes_with_values(tmp_path):
    report = tmp_path / "report.jsonl"
    output = simulate("H100", "--values", "--report", report, "--", *PYTEST, "--gpu", "tests/kernels")
    assert int(re.search(r"(\d+) passed", output)[1]) >= 40 and "skipped" not in output
    totals = json.loads(report.read_text())
    assert totals["launches"] > 0 and totals["uncomputed_launches"] == totals["capture_faults"] == 0


@pytest.mark.parametrize(
    "file, options", [("inside_without_values.py", ["--ranks", 8]), ("inside_with_values.py", ["--values"])]
)
def test_planted_faults_are_caught(file, options):
    simulate("H100", *options, "--", *PYTEST, "--noconftest", Path(__file__).with_name(file))


def test_one_of_eight_ranks_evaluates_saves_and_resumes(tmp_path):
    report = tmp_path / "report.jsonl"
    command = ["H100", "--ranks", 8, "--report", report, "--", "./run_train.sh", "--config", "debug.toml"]
    command += ["--run.dir", tmp_path / "run", "--parallel.compile", "false"]
    command += ["--eval.prompts", '["Hi", "Ho"]', "--eval.max_tokens", 4, "--eval.metrics", '["exact_match"]']
    first, second = (simulate(*command, "--train.steps", steps) for steps in (1, 2))
    assert "layout: 8 x cuda" in first and "failed its check" not in first
    assert "resuming from the checkpoint of step 1" in second and "finished at step 2" in second
    ranks = [json.loads(line) for line in report.read_text().splitlines()]
    assert len(ranks) == 2  # the launchers did not use the card
    assert all(each["collectives"] and each["communicators"][0]["ranks"] == 8 for each in ranks)


def test_a_driver_that_is_too_old_stops_the_launcher(tmp_path):
    command = ["./run_train.sh", "--config", "debug.toml", "--run.dir", tmp_path]
    output = simulate("H100", "--old-driver", "--", *command, code=2)
    assert re.search(r"error: this node has GPUs.*driver.*too old.*pip install torch", output, re.DOTALL)


def test_expandable_segments_take_and_give_back_the_cards_memory(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    program = """
import torch
free, total = torch.cuda.mem_get_info()
x = torch.empty(10 * 2**30, dtype=torch.uint8, device="cuda")
assert torch.cuda.memory_snapshot()[0]["is_expandable"]
assert free - torch.cuda.mem_get_info()[0] == x.nbytes
del x
torch.cuda.empty_cache()
assert torch.cuda.mem_get_info()[0] == free
print(torch.cuda.get_device_name(), total // 2**20)
torch.empty(15 * 2**30, dtype=torch.uint8, device="cuda")
"""
    output = simulate("T4", "--", "python", "-c", program, code=1)
    assert "Tesla T4 15095" in output and "OutOfMemoryError" in output


@pytest.mark.parametrize(
    "words, message",
    [
        (["H100"], "give the command to run after --"),
        (["H100", "--", "./no-such-program"], "cannot run ./no-such-program"),
        (["H100", "--values", "--ranks", 2, "--", "true"], "with values only one"),
    ],
)
def test_bad_arguments_are_named(words, message):
    assert message in simulate(*words, code=2)
