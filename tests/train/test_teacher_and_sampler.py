"""Ids that a model cannot decode are neither taught nor sampled, and a token trains as it was sampled."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.support import post_training as data
from tests.support.families import FAMILIES, ORIGINAL, write_family
from tests.support.models import write_tiny_model
from tests.support.reference import logits, reference_model, tensors_in
from tests.support.runs import train
from torchft import ModelError
from torchft.generation.sampling import Sampling, sample

IDS = [5, 6, 7, 8]


def rename_token(folder, old, new):
    for file in folder.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_padding_rows_are_never_drawn(temperature):
    scores = torch.tensor([[0.0, 1.0, 500.0, 2.0]])
    assert sample(
        scores, Sampling(temperature=temperature, top_k=1), lambda x: x.argmax(-1), vocab_size=2
    ).tolist() == [1]


@pytest.mark.slow
def test_grpo_samples_only_tokens(tmp_path):
    source = write_tiny_model(tmp_path / "source", vocab_size=4000)
    config = data.small_config(tmp_path / "run", source, data.GRPO | {"train.steps": 1, "grpo.max_tokens": 1})
    train(config, train_data=data.PROMPTS, rewards=[data.length])
    lines = (tmp_path / "run/rollouts.jsonl").read_text().splitlines()
    assert lines and all(json.loads(line)["reply"] for line in lines)


@pytest.mark.slow
def test_replies_that_outgrow_longropes_short_factors_train_as_they_were_sampled(tmp_path):
    source = write_family(tmp_path / "source", FAMILIES["phi3"])
    (template := tmp_path / "plain.jinja").write_text(
        "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    )
    prompts = [{"prompt": "x" * (ORIGINAL - short), "number": 1} for short in (0, 1, 4)]
    overrides = data.GRPO | {"train.steps": 1, "model.chat_template": template}
    (step,) = train(
        data.small_config(tmp_path / "run", source, overrides), train_data=prompts, rewards=[data.scattered]
    )
    assert step.extra["log_prob_difference"] < 1e-5


@pytest.mark.slow
def test_the_divergence_covers_only_the_tokens_that_both_models_have(tmp_path):
    student, teacher = (write_tiny_model(tmp_path / str(seed), seed=seed, vocab_size=300) for seed in (0, 1))
    rename_token(teacher, "<|im_start|>", "<|think|>")
    tensors = tensors_in(teacher)
    tensors["lm_head.weight"][[257, 280]] *= 10
    save_file(tensors, teacher / "model.safetensors", {"format": "pt"})
    overrides = {"train.objective": "distill", "distill.teacher": teacher, "train.steps": 1}
    (step,) = train(data.small_config(tmp_path / "run", student, overrides), train_data=[{"input_ids": IDS}])

    shared = [*range(257), 258]
    q, p = (
        logits(reference_model(x), torch.tensor(IDS[:-1]))[:, shared].log_softmax(-1)
        for x in (student, teacher)
    )
    assert step.loss == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-4)
    with pytest.raises(ModelError, match=r"the data has <\|im_start\|>"):
        train(data.small_config(tmp_path / "chats", student, overrides), train_data=data.CHATS)
