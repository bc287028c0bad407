"""A program's own objective: its parameters, its `prepare` pass and its sums."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.objectives import ROWS, TOKENS, Probe, width_of
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_run, logged, saved_tensors, tiny_config, train
from torchft import ConfigError, Trainer, UserError, load_model
from torchft.objectives.sft import SupervisedObjective

PLAIN = {"data.shuffle": False, "schedule.kind": "constant", "schedule.warmup_steps": 0, "optimizer.lr": 0.01}
PLAIN |= {"train.global_batch_size": len(ROWS), "train.micro_batch_tokens": 8, "optimizer.weight_decay": 0.1}


def plain_loop(folder, steps):
    """The same with transformers and torch's AdamW."""
    from transformers import AutoModelForCausalLM

    model, probe = AutoModelForCausalLM.from_pretrained(folder), Probe(width_of(folder)).probe
    weights = [*model.parameters(), *probe.parameters()]
    groups = [
        {"params": [w for w in weights if (w.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer, results = torch.optim.AdamW(groups, lr=0.01), []
    for _ in range(steps):
        loss = 0
        for ids in map(torch.tensor, TOKENS):
            hidden = model.model(ids[None]).last_hidden_state[0, :-1]
            loss += F.cross_entropy(model.lm_head(hidden), ids[1:], reduction="sum")
            loss += (probe(hidden)[:, 0] - ids[1:]).square().sum()
        (loss := loss / sum(len(ids) - 1 for ids in TOKENS)).backward()
        results += [loss.item(), nn.utils.clip_grad_norm_(weights, 1.0).item()]
        optimizer.step()
        optimizer.zero_grad()
    return results, probe.weight.detach()


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "replicas"), [(1, 1), (3, 1), (4, 2)])
def test_its_parameters_train_as_in_a_plain_loop(tmp_path, tiny_model, ranks, replicas):
    def work():
        # Rank 0's starting values count.
        objective = Probe(width_of(tiny_model), seed=torch.distributed.get_rank())
        config = tiny_config(tmp_path, tiny_model, PLAIN | {"parallel.replicate": replicas})
        steps = train(config, train_data=ROWS, objective=objective)
        return [x for step in steps for x in (step.loss, step.grad_norm)], objective.state_dict()

    expected, weight = plain_loop(tiny_model, 4)
    for results, state in run_ranks(ranks, work):
        assert results == pytest.approx(expected, rel=1e-4)
        torch.testing.assert_close(state["probe.weight"], weight, atol=1e-4, rtol=0)
        assert state["unused.weight"].equal(Probe(width_of(tiny_model)).unused.weight)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {"adapter.rank": 2}),
        (2, {"precision.policy": "bf16-pure"}),
        (2, {"precision.policy": "fp16-mixed", "parallel.cpu_offload": True, "train.steps": 12}),
    ],
)
def test_its_parameters_resume_exactly_and_stay_equal_on_all_ranks(tmp_path, tiny_model, ranks, options):
    def work():
        for name, stop_at in [("whole", None), ("resumed", 2), ("resumed", None)]:
            objective = Probe(width_of(tiny_model))
            config = tiny_config(tmp_path / name, tiny_model, PLAIN | options)
            train(config, stop_at=stop_at, train_data=ROWS, objective=objective)
        return objective.probe.weight.tolist()

    first, *others = run_ranks(ranks, work)
    assert (
        all(other == first for other in others) and first != Probe(width_of(tiny_model)).probe.weight.tolist()
    )
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")
    assert saved_tensors(tmp_path / "resumed")["objective", "probe.weight"].tolist() == first


def test_evaluation_turns_its_dropout_off_and_leaves_a_teacher_in_eval_mode(tmp_path, tiny_model):
    objective, modes = Probe(width_of(tiny_model)), set()
    objective.teacher = load_model(tiny_model)
    objective.register_forward_hook(
        lambda self, *_: modes.add((torch.is_grad_enabled(), self.training, self.teacher.training))
    )
    train(tiny_config(tmp_path, tiny_model), train_data=ROWS, eval_data=ROWS, objective=objective)
    assert modes == {(True, True, False), (False, False, False)}


class Drift(SupervisedObjective):
    """Logs how far each sequence's log-probability has moved from the starting model's."""

    def prepare(self, batch, head):
        assert not torch.is_grad_enabled()
        sums = torch.zeros(batch.sequences).index_add(0, batch.target_sequences, head.log_probs())
        return {"start": sums, "twice": torch.stack([sums, sums], 1)}

    def __call__(self, batch, head):
        weight = batch.target_weights[0]  # 0 in a padding batch
        assert batch.extras["twice"].shape == (batch.sequences, 2)
        drift = (head.log_probs().sum() - batch.extras["start"].sum()) * weight
        return {"loss": head.loss_sum(), "drift": drift, "start": batch.extras["start"].sum() * weight}

    def state_dict(self):
        return {"version": 1}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_what_prepare_returns_comes_back_with_its_example_also_after_a_resume(tmp_path, tiny_model, ranks):
    config = tiny_config(tmp_path, tiny_model, PLAIN | {"train.global_batch_size": 1, "train.steps": 5})
    for stop_at in 2, None:
        train(config, ranks, stop_at, train_data=ROWS, eval_data=ROWS, objective=Drift())
    model = load_model(tiny_model)
    expected = [-F.cross_entropy(model.logits(ids[:-1]), torch.tensor(ids[1:])).item() for ids in TOKENS]
    assert logged(tmp_path, "start") == pytest.approx(expected, rel=1e-5)
    assert logged(tmp_path, "eval_start") == pytest.approx(
        [np.average(expected, weights=[len(ids) - 1 for ids in TOKENS])] * 2, rel=1e-5
    )
    before, after = logged(tmp_path, "eval_drift")
    assert abs(before) < 1e-5 < after
    with pytest.raises(ConfigError, match="held-out data has changed"):
        Trainer(config, train_data=ROWS, eval_data=[{"input_ids": [9, 8, 7]}], objective=Drift())


def test_a_wrong_prepare_is_explained(tmp_path, caplog):
    class PerTarget(SupervisedObjective):
        def prepare(self, batch, head):
            return {"log_probs": head.log_probs()}

    class Unrelated(SupervisedObjective):
        def prepare(self, model, device):
            raise AssertionError

    with pytest.raises(UserError, match="a row for each sequence"):
        train(tiny_config(tmp_path / "first"), train_data=ROWS, objective=PerTarget())
    assert len(train(tiny_config(tmp_path / "second"), train_data=ROWS, objective=Unrelated())) == 4
    assert "Unrelated.prepare does not take (batch, head)" in caplog.text


@pytest.mark.slow
def test_a_sum_that_some_ranks_lack_is_zero_there(tmp_path):
    class Uneven(SupervisedObjective):
        def __call__(self, batch, head):
            names = ["a"] if torch.distributed.get_rank() == 0 else ["b", "c"]
            return {"loss": head.loss_sum()} | dict.fromkeys(names, batch.target_weights.sum())

    config = tiny_config(tmp_path, None, {"train.steps": 1, "train.global_batch_size": 2})
    (step,) = train(config, 2, train_data=ROWS[:2], eval_data=ROWS[:2], objective=Uneven())
    assert step.extra == pytest.approx({"a": 4 / 6, "b": 2 / 6, "c": 2 / 6})
    assert logged(tmp_path, "eval_c") == pytest.approx([2 / 6] * 2)


def test_a_parameter_that_it_gets_later_is_refused(tmp_path, tiny_model):
    objective = Probe(width_of(tiny_model))
    with Trainer(tiny_config(tmp_path, tiny_model), train_data=ROWS, objective=objective) as trainer:
        objective.probe = nn.Linear(trainer.model.args.dim, 1)
        with pytest.raises(UserError, match=r"probe\.weight was added to the objective"):
            trainer.fit()


class OwnState(Probe):
    def state_dict(self):
        return {"count": 1}

    def load_state_dict(self, state):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Probe, OwnState])
def test_it_resumes_if_it_holds_the_model_or_has_its_own_state_dict(tmp_path, tiny_model, kind):
    for name, stop_at in [("whole", None), ("resumed", 2), ("resumed", None)]:
        objective = kind(width_of(tiny_model))
        hold = SimpleNamespace(on_start=lambda trainer, to=objective: setattr(to, "model", trainer.model))
        config = tiny_config(tmp_path / name, tiny_model)
        train(config, stop_at=stop_at, train_data=ROWS, objective=objective, callbacks=[hold])
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")
