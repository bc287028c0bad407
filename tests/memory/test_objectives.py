"""What the planner counts for a teacher, a KL reference and sampling."""

import json

import pytest

from harness.planned_runs import compare_objective
from tests.support.models import write_tiny_model
from tests.support.runs import tiny_config, train
from torchft.cli.main import main

GRPO = ["--train.objective", "grpo"]


def planned(capsys, *flags):
    assert main(["plan", "--config", "debug.toml", "--data.eval", "none", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)["at_most"]


def test_plan_counts_a_second_model_only_where_there_is_one(tiny_model, capsys):
    penalty, distill = (
        [*GRPO, "--grpo.beta", "0.1"],
        ["--train.objective", "distill", "--distill.teacher", str(tiny_model)],
    )
    full = planned(capsys, *penalty)
    assert full["frozen_model"] == full["weights"] / 2  # bf16 beside fp32
    assert planned(capsys, *penalty, "--adapter.rank", "4")["frozen_model"] == 0
    assert planned(capsys, *distill)["frozen_model"] == full["frozen_model"]
    assert 0 < planned(capsys, *distill, "--distill.quantize", "nf4")["frozen_model"] < full["frozen_model"]


def test_plan_counts_the_teacher_of_sampled_replies(tiny_model, capsys):
    on_policy = ["--train.objective", "distill", "--distill.on_policy", "true", "--data.max_seq_len", "64"]
    offline = planned(capsys, *on_policy[:2], "--distill.teacher", str(tiny_model))
    taught = planned(capsys, *on_policy, "--distill.teacher", str(tiny_model))
    hidden_states = 8 * 512 * json.loads((tiny_model / "config.json").read_text())["hidden_size"] * 2
    assert taught["frozen_model"] == offline["frozen_model"] + hidden_states and taught["kv_cache"] > 0
    by_itself = [*on_policy, "--distill.teacher_prompt", "{hint}"]
    assert planned(capsys, *by_itself) == taught
    assert planned(capsys, *by_itself, "--adapter.rank", "4")["frozen_model"] == hidden_states


def test_plan_counts_the_replies_that_a_step_samples(capsys):
    short, long = (
        planned(capsys, *GRPO, "--data.max_seq_len", "64", "--grpo.max_tokens", n) for n in ("64", "192")
    )
    assert long["activations"] == 2 * short["activations"]
    # Eight groups of eight hold each prompt once, and one more sequence's room is for the last prompt.
    assert long["kv_cache"] / short["kv_cache"] == (9 * 64 + 65 * 192) / (9 * 64 + 65 * 64)


@pytest.mark.slow
def test_a_distillation_is_planned_within_a_tenth(tmp_path):
    for name, estimated, measured in compare_objective(tmp_path, "distill", 1, ["LoRA"]):
        assert estimated == pytest.approx(measured, rel=0.1), name


@pytest.mark.slow
def test_the_advice_has_the_teacher_and_the_replies(tmp_path, capsys):
    def advice(*flags):
        assert main(["plan", "--config", "debug.toml", "--data.eval", "none", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)["overrides"]

    teacher = write_tiny_model(tmp_path)
    file = teacher / "config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"intermediate_size": 2**17, "num_hidden_layers": 32})
    )
    distill = ["--train.objective", "distill", "--distill.teacher", str(teacher)]
    assert advice(*distill, "--gpu-memory", "1.5GiB") == {"distill.quantize": "nf4"}
    assert advice(*GRPO, "--grpo.max_tokens", "1000000", "--gpu-memory", "0.5GiB")["grpo.max_tokens"] < 10**6


@pytest.mark.slow
def test_plan_takes_an_adapters_settings_as_a_run_does(tiny_model, tmp_path, capsys):
    first = {"adapter.rank": 4, "train.steps": 0, "export.final": True}
    train(tiny_config(tmp_path / "run", tiny_model, first))
    capsys.readouterr()
    base = ["--model.source", str(tiny_model)]
    continued = [*base, "--adapter.init_from", str(tmp_path / "run" / "export")]
    assert planned(capsys, *continued) == planned(capsys, *base, "--adapter.rank", "4")
    assert main(["plan", "--config", "debug.toml", *continued, "--adapter.rank", "8"]) != 0
    assert "adapter.rank is 8" in capsys.readouterr().err
