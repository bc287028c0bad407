"""The Trainer's numbers beside those of transformers, PEFT and TRL."""

import json
import math
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.models import write_tiny_model
from tests.support.runs import logged, tiny_config, train
from torchft import Trainer
from torchft.cli.main import main

OPTIONS = {
    "train.steps": 10,
    "data.shuffle": False,
    "optimizer.weight_decay": 0.1,
    "schedule.kind": "constant",
}
OPTIONS |= {"schedule.warmup_steps": 0, "train.micro_batch_tokens": 300}


def chats_of(path):
    return [json.loads(line)["messages"] for line in Path(path).read_text().splitlines()]


def padded_batch(tokenizer, chats):
    """Ids and labels of one-turn chats, by transformers' own rendering."""
    texts = tokenizer.apply_chat_template(chats, tokenize=False)
    batch = tokenizer([text.removesuffix("\n") for text in texts], padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for row, chat in zip(labels, chats, strict=True):
        row[: len(tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"])] = -100
    return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"], "labels": labels}


def plain_loop(model, config):
    tokenizer, chats = AutoTokenizer.from_pretrained(config.model.source), chats_of(config.data.train)
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [{"params": [w for w in trainable if w.ndim == 2], "weight_decay": 0.1}]
    groups += [{"params": [w for w in trainable if w.ndim == 1], "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=config.optimizer.lr)
    numbers = []
    for step in range(10):
        loss = model(**padded_batch(tokenizer, chats[8 * step : 8 * step + 8])).loss
        loss.backward()
        numbers += [loss.item(), torch.nn.utils.clip_grad_norm_(trainable, 1.0).item()]
        optimizer.step()
        optimizer.zero_grad()
    return numbers


def our_numbers(config):
    return [number for metrics in train(config) for number in (metrics.loss, metrics.grad_norm)]


@pytest.mark.parametrize("tied", [False, True])
def test_full_steps_equal_a_plain_transformers_loop(tmp_path, tied):
    source = write_tiny_model(tmp_path / "model", tie_word_embeddings=tied)
    config = tiny_config(tmp_path / "run", source, OPTIONS)
    expected = plain_loop(AutoModelForCausalLM.from_pretrained(source), config)
    assert our_numbers(config) == pytest.approx(expected, rel=1e-4)


def test_lora_steps_equal_peft_from_the_same_adapter(tmp_path, tiny_model):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    settings = LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), settings)
    model.save_pretrained(tmp_path / "adapter")
    config = tiny_config(tmp_path / "run", tiny_model, OPTIONS | {"adapter.init_from": tmp_path / "adapter"})
    assert our_numbers(config) == pytest.approx(plain_loop(model, config), rel=1e-4)


def test_evaluation_equals_transformers_in_the_run_and_from_the_command(tmp_path, tiny_model, capsys):
    held_out = tiny_config(tmp_path).data.train.replace("_train.", "_eval.")
    batch = padded_batch(AutoTokenizer.from_pretrained(tiny_model), chats_of(held_out))
    expected = AutoModelForCausalLM.from_pretrained(tiny_model)(**batch).loss.item()
    train(tiny_config(tmp_path, tiny_model, {"data.eval": held_out, "adapter.dropout": 0.2}))
    before, after = logged(tmp_path, "eval_loss")
    assert before == pytest.approx(expected, rel=1e-5)
    for model, loss in [(tiny_model, before), (tmp_path, after)]:
        capsys.readouterr()
        assert main(["eval", str(model), "--data", held_out, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["eval_loss"] == pytest.approx(loss, rel=1e-5)


def test_a_uniform_model_reports_the_log_of_its_vocabulary(tmp_path):
    source = write_tiny_model(tmp_path / "model", initializer_range=1e-12)
    config = tiny_config(tmp_path / "run", source, {"optimizer.lr": 0.0, "train.micro_batch_tokens": 100})
    assert [metrics.loss for metrics in train(config, stop_at=3)] == pytest.approx([math.log(259)] * 3)


@pytest.mark.slow
def test_dpo_loss_and_gradients_equal_trl(tmp_path, tiny_model):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    # TRL counts all that the template puts after the reply, so this one puts nothing after the terminator.
    template = "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    template += "{% if add_generation_prompt %}<|im_start|>assistant: {% endif %}"
    (tmp_path / "chat.jinja").write_text(template)
    chats = chats_of(tiny_config(tmp_path).data.train)
    pairs = [
        {"prompt": a[:1], "chosen": a[1:], "rejected": b[1:]}
        for a, b in zip(chats[:4], chats[4:], strict=False)
    ]
    options = {"train.objective": "dpo", "model.chat_template": tmp_path / "chat.jinja", "train.steps": 3}
    options |= {
        "optimizer.max_grad_norm": 0.0,
        "optimizer.weight_decay": 0.0,
        "optimizer.lr": 2e-4,
        "train.global_batch_size": 4,
    }
    gradients = []

    class WatchedSGD(torch.optim.SGD):
        def step(self):
            gradients.append(
                {name: w.grad.full_tensor().clone() for name, w in ours.model.named_parameters()}
            )
            super().step()

    config = tiny_config(tmp_path / "run", tiny_model, OPTIONS | options)
    with Trainer(config, train_data=pairs, optimizer=WatchedSGD) as ours:
        losses = [metrics.loss for metrics in ours.steps()]

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.chat_template = template
    theirs = DPOTrainer(
        AutoModelForCausalLM.from_pretrained(tiny_model),
        AutoModelForCausalLM.from_pretrained(tiny_model),
        DPOConfig(str(tmp_path / "trl"), beta=0.1, use_cpu=True, bf16=False, report_to=[]),
        train_dataset=Dataset.from_list(pairs),
        processing_class=tokenizer,
    )
    optimizer = torch.optim.SGD(theirs.model.parameters(), lr=2e-4)
    for loss, gradient in zip(losses, gradients, strict=True):
        expected = theirs.compute_loss(theirs.model, theirs.data_collator(list(theirs.train_dataset)))
        expected.backward()
        assert loss == pytest.approx(expected.item(), rel=1e-4)
        for name, weight in theirs.model.named_parameters():
            assert (gradient[name] - weight.grad).norm() <= 1e-4 * weight.grad.norm(), name
        optimizer.step()
        optimizer.zero_grad()
    assert losses[2] < losses[0] - 0.01
