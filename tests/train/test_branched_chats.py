"""Runs on chats that are learned in branches, against one example a turn."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.data import chat, open_tokenizer, stock_template, tokenize
from tests.support.post_training import PLAIN_SGD, Gradients
from tests.support.reference import reference_model
from tests.support.runs import edit_manifest, logged, tiny_config, train
from torchft import ConfigError, Trainer
from torchft.data.loader import Loader
from torchft.objectives.sft import SupervisedObjective
from torchft.tokenizer import chat_masks

QWEN3 = stock_template("qwen3")


def reasoning_chat(name, turns):
    texts = [(f"{name}{n}?", f"<think>\nhm, {n} and {name}\n</think>\n\nIt is {n}.") for n in range(turns)]
    return chat(*(text for turn in texts for text in turn))


CHATS = [reasoning_chat("a", 8), reasoning_chat("b", 1), reasoning_chat("c", 3)]
TURNS = [
    {"prompt": x["messages"][:n], "completion": x["messages"][n]["content"]}
    for x in CHATS
    for n in range(1, len(x["messages"]), 2)
]


def config_of(folder, source, overrides=None):
    settings = {"model.chat_template": str(QWEN3), "train.steps": 1, "train.global_batch_size": 3}
    return tiny_config(folder, source, PLAIN_SGD | settings | {"data.max_seq_len": 512} | (overrides or {}))


@pytest.fixture(scope="module")
def one_example_a_turn(tiny_model):
    """The loss and gradients of transformers' model, on each turn after transformers' prompt for it."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    model = reference_model(tiny_model)
    losses = []
    for turn in TURNS:
        options = {"chat_template": QWEN3.read_text(), "add_generation_prompt": True}
        prompt = tokenizer.apply_chat_template(turn["prompt"], **options)["input_ids"]
        reply = tokenizer.encode(turn["completion"] + "<|im_end|>")
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        losses.append(F.cross_entropy(logits, torch.tensor(reply), reduction="none"))
    loss = torch.cat(losses).mean()
    loss.backward()
    return loss.item(), {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [{}, {"train.share_prefixes": False}, {"data.max_seq_len": 300}])
def test_the_loss_and_gradients_are_those_of_one_example_a_turn(
    tmp_path, tiny_model, one_example_a_turn, overrides
):
    gradients = Gradients()
    config = config_of(tmp_path, tiny_model, overrides | {"train.micro_batch_tokens": 64})
    with Trainer(config, train_data=CHATS, optimizer=gradients) as trainer:
        gradients.model = trainer.model
        (step,) = trainer.steps()
        plan = trainer._resolved.plan
        data = trainer._datasets.train
        micro_batches = trainer._engine.loader.read_step(data, data.ids).micro_batches
    loss, expected = one_example_a_turn
    assert step.examples == 3 and step.loss == pytest.approx(loss, abs=1e-5)
    torch.testing.assert_close(gradients.updates[0], expected, atol=1e-5, rtol=1e-4)
    # The plan covers the largest micro-batch, but for the last token of each branch, which needs no node.
    held = plan.job.tokens_held(plan)
    assert held - 8 <= max(each.nodes for each in micro_batches) <= held <= config.data.max_seq_len
    assert max(sum(each.paths.lengths) for each in micro_batches) <= plan.job.path_tokens(plan)


def test_the_history_is_computed_once_however_small_the_micro_batches():
    data = tokenize(CHATS[:1], open_tokenizer(template=QWEN3))
    inputs = [tuple(each.tokens[: each.supervised.nonzero()[0][-1]]) for each in data.example(0).sequences]
    distinct = {tokens[: end + 1] for tokens in inputs for end in range(len(tokens))}
    (micro_batch,) = Loader(0, 1, 16, True, 0, torch.device("cpu")).read_step(data, data.ids).micro_batches
    assert micro_batch.nodes == len(distinct)


class Drift(SupervisedObjective):
    """Logs how far each sequence's log-probability is from what `prepare` found for it."""

    def prepare(self, batch, head):
        return {"start": torch.zeros(batch.sequences).index_add(0, batch.target_sequences, head.log_probs())}

    def __call__(self, batch, head):
        drift = (self.prepare(batch, head)["start"] - batch.extras["start"]).abs().sum()
        return {"loss": head.loss_sum(), "drift": drift.detach() * batch.target_weights[0]}


@pytest.mark.slow
def test_each_branch_gets_its_own_prepared_row_on_two_ranks(tmp_path, tiny_model, one_example_a_turn):
    config = config_of(tmp_path, tiny_model, {"data.max_seq_len": 300, "train.micro_batch_tokens": 64})
    (step,) = train(config, 2, train_data=CHATS, objective=Drift())
    assert step.extra["drift"] < 1e-5 and step.loss == pytest.approx(one_example_a_turn[0], abs=1e-5)


@pytest.mark.slow
def test_distillation_learns_the_branches(tmp_path, tiny_model):
    distill = {
        "train.objective": "distill",
        "distill.teacher": str(tiny_model),
        "train.global_batch_size": 12,
    }
    (of_chats,) = train(config_of(tmp_path / "a", None, distill), train_data=CHATS)
    (of_turns,) = train(config_of(tmp_path / "b", None, distill), train_data=TURNS)
    assert (of_chats.loss, of_chats.grad_norm) == pytest.approx((of_turns.loss, of_turns.grad_norm), rel=1e-5)


@pytest.mark.slow
def test_an_old_run_is_told_that_its_chats_now_branch(tmp_path, monkeypatch):
    config = config_of(tmp_path / "run", None, {"train.steps": 2})
    with monkeypatch.context() as old:
        old.setattr(chat_masks, "needs_branches", lambda *_: False)
        train(config.replace({"data.cache_dir": str(tmp_path / "old")}), stop_at=1, train_data=CHATS)
    edit_manifest(tmp_path / "run", lambda manifest: manifest.metadata.update(data_version=2))
    with pytest.raises(
        ConfigError, match=r"(?s)reads differently: .*2 learned in branches.*branch of its own"
    ):
        train(config, train_data=CHATS)
    train(config.replace({"run.allow_changes": True}), train_data=CHATS)
    assert logged(tmp_path / "run", "examples") == [3, 3]
