"""The promises, for the objectives beyond supervised fine-tuning: any layout, and an exact resume."""

import json
import shutil

import pytest
import torch.distributed as dist

from tests.support import post_training as data
from tests.support.data import write_jsonl
from tests.support.models import write_tiny_model
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_run, logged, train
from torchft import Config, ConfigError, DataError, ModelError, Trainer
from torchft.cli.main import main
from torchft.metrics.json_lines import read_json_lines

LORA, QLORA = {"adapter.rank": 4}, {"adapter.rank": 4, "model.quantize": "nf4"}
PENALTY = data.GRPO | {"grpo.beta": 0.1, "grpo.log_groups": 3}
CASES = {
    "grpo": PENALTY | {"grpo.iterations": 2},
    "grpo-lora": PENALTY | LORA | {"adapter.dora": True, "parallel.reshard_after_forward": True},
    # Few replies have an advantage, so some rank has none.
    "grpo-qlora": data.GRPO
    | QLORA
    | {"grpo.generations": 2, "train.global_batch_size": 1, "grpo.log_groups": 3},
    "distill": {"train.objective": "distill", "distill.kl_weight": 0.5, "train.global_batch_size": 2},
    "distill-qlora": {"train.objective": "distill", "distill.quantize": "nf4"} | QLORA,
    "kto-lora": {"train.objective": "kto", "train.global_batch_size": 2, "optimizer.lr": 0.01} | LORA,
    "ipo": {
        "train.objective": "dpo",
        "train.dpo_loss": "ipo",
        "train.global_batch_size": 2,
        "optimizer.lr": 1e-4,
    },
    "orpo-qlora": {"train.objective": "dpo", "train.dpo_loss": "orpo", "train.global_batch_size": 2} | QLORA,
}
RECORDS = {"single": data.CHATS, "pairs": data.PAIRS, "labelled": data.LABELLED, "prompts": data.PROMPTS}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A student, and a teacher of another width."""
    folder = tmp_path_factory.mktemp("models")
    return data.write_stopping_model(folder / "student"), write_tiny_model(
        folder / "teacher", seed=1, hidden_size=128
    )


def run_case(name, folder, models, overrides=None, stop_at=None):
    settings = {"optimizer.lr": 1e-3} | CASES[name] | (overrides or {})
    if name.startswith("distill"):
        settings = {"distill.teacher": str(models[1])} | settings
    config = data.small_config(folder, models[0], settings)
    records = RECORDS[config.needs.form]
    rewards = [data.scattered] if config.needs.sampling else None
    return train(config, stop_at=stop_at, train_data=records, eval_data=records[:2], rewards=rewards)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("runs")
    for name in CASES:
        run_case(name, folder / name, models)
    return folder


def figures(run):
    """Each line of metrics.jsonl, without what depends on the clock or the layout."""
    varying = ("tokens_per_s", "peak_memory_bytes", "computed_tokens", "sampling_seconds", "scoring_seconds")
    varying += ("reward_accuracy", "eval_reward_accuracy")  # at the start, the sign of a rounding error
    lines = read_json_lines(run / "metrics.jsonl")
    return [{name: value for name, value in line.items() if name not in varying} for line in lines]


def rollouts(run):
    return read_json_lines(run / "rollouts.jsonl")


@pytest.mark.slow
def test_three_ranks_with_small_micro_batches_give_the_same_run(tmp_path, models, undisturbed):
    runs = [(name, 1, tmp_path / name) for name in CASES]
    runs += [(name, 3, tmp_path / f"{name}-context") for name in ("grpo", "distill", "kto-lora")]

    def run_all():
        for name, context, run in runs:
            run_case(name, run, models, {"train.micro_batch_tokens": 64, "parallel.context": context})
        return dist.get_world_size()

    assert run_ranks(3, run_all) == [3] * 3
    for name, _, run in runs:
        for found, expected in zip(figures(run), figures(undisturbed / name), strict=True):
            assert found == pytest.approx(expected, rel=1e-4, abs=1e-4), run.name
        assert rollouts(run) == rollouts(undisturbed / name)
        assert max(logged(undisturbed / name, "grad_norm")) > 0
    assert len(rollouts(undisturbed / "grpo")) == (3 + 1 + 3) * 4  # an epoch has four prompts
    assert max(logged(tmp_path / "grpo", "log_prob_difference")) < 1e-5
    for name in "grpo", "grpo-lora":
        first, *_, last = logged(tmp_path / name, "kl")
        assert last > 1e-4 and (name == "grpo" or first < 1e-9)
    assert max(logged(tmp_path / "kto-lora", "kl")) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grpo", "grpo-lora", "distill-qlora", "kto-lora"])
def test_a_resume_is_exact_after_steps_that_were_lost(tmp_path, models, undisturbed, name):
    run_case(name, tmp_path, models, {"checkpoint.every_steps": 1, "checkpoint.on_best": False}, stop_at=2)
    shutil.rmtree(max((tmp_path / "checkpoints").glob("step-*")))
    assert [each.step for each in run_case(name, tmp_path, models)] == [2, 3]
    assert_same_run(tmp_path, undisturbed / name)
    assert figures(tmp_path) == figures(undisturbed / name) and rollouts(tmp_path) == rollouts(
        undisturbed / name
    )


@pytest.mark.slow
def test_a_teacher_may_be_a_run_and_may_move_but_not_change(tmp_path, models, undisturbed):
    def run(teacher, step):
        return run_case("distill", tmp_path / "run", models, {"distill.teacher": str(teacher)}, stop_at=step)

    run(undisturbed / "orpo-qlora", 1)
    run(shutil.copytree(undisturbed / "orpo-qlora", tmp_path / "moved"), 2)
    with pytest.raises(ConfigError, match=r"the weights of distill\.teacher: was"):
        run(models[0], 3)


@pytest.mark.slow
def test_a_reference_that_has_changed_is_refused(tmp_path, models):
    source = shutil.copytree(models[0], tmp_path / "source")
    run_case("grpo", tmp_path / "run", [source], stop_at=1)
    data.write_stopping_model(source, seed=5)
    with pytest.raises(ConfigError, match="the weights of the KL reference: was"):
        run_case("grpo", tmp_path / "run", [source])


@pytest.mark.slow
def test_the_reference_of_a_run_that_starts_from_another_is_that_one(tmp_path, models, undisturbed):
    def run(start, stop_at=None):
        overrides = {"checkpoint.init_from": str(start), "grpo.iterations": 1, "run.allow_changes": True}
        return run_case("grpo", tmp_path / "run", models, overrides, stop_at)

    (first,) = run(start := shutil.copytree(undisturbed / "distill", tmp_path / "start"), 1)
    second, _ = run(start.rename(tmp_path / "moved"))
    assert first.extra["kl"] < 1e-9 and second.extra["kl"] > 1e-4


def test_a_teacher_with_another_vocabulary_is_refused(tmp_path, models):
    teacher = shutil.copytree(models[1], tmp_path / "teacher")
    tokenizer = json.loads((teacher / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (teacher / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ModelError, match="2 tokens differ: 'a' is 64 for the student, and is 65"):
        run_case("distill", tmp_path / "run", [models[0], teacher])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "records", "fields"),
    [
        ("kto-lora", data.LABELLED, {"eval_reward_margin", "eval_reward_accuracy"}),
        ("orpo-qlora", data.PAIRS, {"eval_reward_margin", "eval_reward_accuracy", "eval_dpo_loss"}),
        ("distill", data.CHATS, set()),
        ("grpo", data.CHATS, set()),
    ],
)
def test_eval_opens_each_kind_of_run(tmp_path, undisturbed, capsys, name, records, fields):
    file = write_jsonl(tmp_path / "data.jsonl", records[:2])
    assert main(["eval", str(undisturbed / name), "--data", str(file), "--json"]) == 0
    found, last = json.loads(capsys.readouterr().out), figures(undisturbed / name)[-1]
    assert found.keys() == {"eval_loss", "perplexity", "examples"} | fields
    file = write_jsonl(file, data.CHATS)
    assert main(["eval", str(undisturbed / name), "--data", str(file), "--train.objective", "sft"]) == 0
    if name == "distill":
        assert found["eval_loss"] == pytest.approx(last["eval_cross_entropy"], rel=1e-4)
    elif fields:
        assert found["eval_reward_margin"] == pytest.approx(last["eval_reward_margin"], abs=1e-4)


@pytest.mark.parametrize(
    ("overrides", "rates"),
    [
        ({"train.objective": "dpo"}, (1e-6, 1e-5)),
        ({"train.objective": "dpo", "train.dpo_loss": "simpo"}, (1e-6, 1e-5)),
        (data.GRPO, (1e-6, 1e-5)),
    ],
)
def test_default_learning_rates(overrides, rates):
    from torchft.train.resolve import objective_settings

    configs = [data.small_config("run", None, overrides | {"optimizer.lr": None} | x) for x in ({}, LORA)]
    assert tuple(objective_settings(config)["optimizer.lr"] for config in configs) == rates


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (
            {"grpo": {"rewards": ["valid_json"]}},
            'grpo.rewards needs train.objective = "grpo", and that is "sft"',
        ),
        ({"train": {"dpo_loss": "ipo"}}, 'train.dpo_loss needs train.objective = "dpo"'),
        ({"train": {"dpo_beta": 0.2}}, 'train.dpo_beta needs train.objective = "dpo" or "kto"'),
        ({"train": {"objective": "dpo", "simpo_gamma": 1.0}}, 'dpo_loss = "simpo", and that is "sigmoid"'),
        ({"data": {"prompt": "{q}", "completion": "{a}", "rejected": "{b}"}}, "data.rejected needs"),
        ({"train": {"objective": "distill"}}, "needs distill.teacher"),
        ({"train": {"objective": "grpo"}, "grpo": {"rewards": [len]}}, "Give functions to the Trainer"),
        (
            {"train": {"objective": "grpo"}, "grpo": {"rewards": ["exact"]}},
            "grpo.rewards has exact. A scorer",
        ),
    ],
)
def test_settings_that_would_do_nothing_are_refused(sections, message):
    with pytest.raises(ConfigError, match=message):
        Config.from_dict({"run": {"dir": "run"}, "model": {"source": "model"}} | sections)


def test_kto_warns_of_labels_that_are_out_of_balance(tmp_path, caplog):
    config = data.small_config(tmp_path, None, {"train.objective": "kto", "kto.desirable_weight": 2.0})
    Trainer(config, train_data=data.LABELLED).close()
    assert "the good replies weigh 8 in all, and the bad ones 2. Raise kto.undesirable_weight" in caplog.text


def test_kto_refuses_one_kind_of_reply_unless_its_weights_are_set(tmp_path):
    good = [record | {"label": True} for record in data.LABELLED]
    config = data.small_config(tmp_path, None, {"train.objective": "kto"})
    with pytest.raises(DataError, match="has no undesirable reply"):
        Trainer(config, train_data=good)
    Trainer(config.replace({"kto.desirable_weight": 1.0}), train_data=good).close()


@pytest.mark.slow
def test_ktos_baseline_survives_a_resume_under_another_limit(tmp_path, models):
    """Only the mismatched sequences are longer than that."""
    sizes = [(40, 1), (1, 40)] * 2
    records = [
        {"prompt": str(i) + "x" * a, "completion": "y" * b, "label": i < 2} for i, (a, b) in enumerate(sizes)
    ]
    calm, cut = (
        data.small_config(tmp_path / x, models[0], {"train.objective": "kto"}) for x in ("calm", "cut")
    )
    train(calm, train_data=records)
    train(cut, stop_at=1, train_data=records)
    train(cut.replace({"data.max_seq_len": 72}), train_data=records)
    assert_same_run(tmp_path / "calm", tmp_path / "cut")
