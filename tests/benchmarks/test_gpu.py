"""`python -m benchmarks.gpu` at a tiny size, so that it keeps working."""

import subprocess
import sys

import pytest

from benchmarks.gpu.job import ROOT, Job
from benchmarks.gpu.parts import PARTS
from benchmarks.gpu.summary import StepResult, summarize
from torchft.formats.source import open_source

pytestmark = pytest.mark.slow


def figures_of(part, tmp_path):
    (tmp_path / part).mkdir()
    job = Job(part, str(tmp_path / part), tiny=True)
    PARTS[part][0](job)
    return job.reported()[1]


def command(*words):
    """The exit code, and each part's row of the summary."""
    line = [sys.executable, "-m", "benchmarks.gpu", "--tiny", *words]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    rows = done.stdout.partition("== summary\n")[2].partition("\n\n")[0].splitlines()
    return done.returncode, dict(row.split(maxsplit=1) for row in rows)


@pytest.mark.parametrize("part", ["lora", "qlora", "full"])
def test_our_parts_report_speed_memory_and_kernels(part, tmp_path, capsys):
    figures = figures_of(part, tmp_path)
    assert figures["rate"] > 0 and figures["peak"] > 0 and figures["planner_error"] > -1
    assert "top kernels" in capsys.readouterr().out


@pytest.mark.parametrize(("part", "field"), [("experts", "n_experts"), ("windows", "sliding_window")])
def test_experts_and_windows_are_measured_on_models_that_have_them(part, field, tmp_path):
    assert figures_of(part, tmp_path)["rate"] > 0
    assert 0 < getattr(open_source(str(tmp_path / part / "model")).args, field) < 32  # a sequence's length


@pytest.mark.parametrize("part", ["peft", "transformers", "generate", "long", "grpo"])
def test_peers_and_other_parts_report_speed_and_memory(part, tmp_path):
    figures = figures_of(part, tmp_path)
    assert figures["rate"] > 0 and figures["peak"] > 0


def test_a_shared_prompt_spares_tokens(tmp_path):
    plain, shared = (figures_of(part, tmp_path)["computed"] for part in ("chats", "chats-shared"))
    assert 0.25 < shared < 0.7 < plain <= 1


def test_a_start_is_timed_from_weights_on_disk(tmp_path):
    figures = figures_of("start", tmp_path)
    assert figures["cold"] > 0 and figures["warm"] > 0


def test_a_failing_part_hides_no_later_one(tmp_path):
    chats = tmp_path / "chats.jsonl"
    chats.write_text('{"messages": 1}\n')
    code, rows = command("--chats", str(chats), "chats", "ranks", "resume")
    assert code == 1
    assert rows["chats"].startswith("FAILED") and "chats.jsonl" in rows["chats"]
    assert rows["ranks"].startswith("ok") and "losses within" in rows["ranks"]
    assert rows["resume"].startswith("ok") and "bit-identical" in rows["resume"]


def test_a_part_is_ended_at_its_time_limit():
    code, rows = command("--minutes", "0.001", "lora")
    assert code == 1 and rows["lora"].startswith("FAILED") and "not done in" in rows["lora"]


def test_targets_are_judged_in_their_own_direction():
    figures = {
        "lora": {"rate": 15_000, "planner_error": 0.02},
        "fp8": {"rate": 17_000, "planner_error": -0.07},
        "qlora": {"rate": 14_500},
        "generate": {"rate": 7_000},
    }
    outcomes = {name: StepResult("ok", 1, [], each) for name, each in figures.items()}
    verdicts = [line.split("  ")[-1] for line in list(summarize(outcomes, judge=True))[-5:]]
    assert verdicts == ["must met", "MISSED", "aim met", "below the aim", "must met"]
