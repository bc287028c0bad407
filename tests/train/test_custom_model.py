"""Trainer(model=factory), and the example that trains any transformers model with it."""

import json
import re
import runpy
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import nn

from tests.support.data import open_tokenizer
from tests.support.families import RECORDS, SEQUENCES, numbers_of, plain_loop, run_config, write_family
from tests.support.ranks import run_ranks
from tests.support.reference import difference, no_warnings, reference_model, tensors_in
from tests.support.runs import assert_same_run, logged, saved_tensors, tiny_config, train
from torchft import ConfigError, ModelError, Trainer, UserError, export, load_model

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_any_model.py"
TEMPLATE = "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}<|endoftext|>{% endfor %}"
TEMPLATE += "{{ '<assistant>' if add_generation_prompt }}"
# Families that torchft does not write. The first caps its logits, and the second has a vision tower.
GEMMA2 = {"model_type": "gemma2", "head_dim": 16, "sliding_window": 7, "final_logit_softcapping": 3.0}
GEMMA2 |= {"tie_word_embeddings": True, "attn_logit_softcapping": None}
LLAVA = {"model_type": "llava", "text_config": {"model_type": "llama"}}


class Mixer(nn.Module):
    """Each token sees the mean of those up to it. One weight is tied across a block's edge."""

    def __init__(self, dropout=0.0, frozen=False, counts=False):
        super().__init__()
        self.embedding, self.last = nn.Embedding(259, 16).requires_grad_(not frozen), nn.Linear(16, 16)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Dropout(dropout)) for _ in range(2)
        )
        self.last.weight = self.blocks[0][0].weight
        self.head, self.counts = nn.Linear(16, 259), counts
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, batch):
        return self.hidden(batch.tokens.split(batch.sequence_lengths))

    def hidden(self, sequences):
        x = torch.cat([self.embedding(ids).cumsum(0) for ids in sequences])
        self.passes = self.passes + self.counts
        for block in self.blocks:
            x = x + block(x)
        return self.last(x) + (0.1 * self.passes).to(x.dtype)


class Reference(nn.Module):
    """With the call that `plain_loop` makes on a transformers model."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.mixer = Mixer()

    def forward(self, ids, labels):
        logits = self.mixer.head(self.mixer.hidden(ids))
        self.loss = nn.functional.cross_entropy(logits[:-1], labels[0, 1:])
        return self


@pytest.mark.parametrize(
    ("ranks", "recompute"), [(1, "none"), (1, "full"), pytest.param(3, "selective", marks=pytest.mark.slow)]
)
def test_it_follows_a_plain_loop(tmp_path, ranks, recompute):
    config = run_config(tmp_path, None, {"parallel.recompute": recompute, "train.micro_batch_tokens": 40})
    steps = train(config, ranks, model=Mixer, train_data=RECORDS)
    assert numbers_of(steps) == pytest.approx(plain_loop(Reference(config.run.seed), config), rel=1e-5)
    assert steps[0].computed_tokens == sum(map(len, SEQUENCES))  # nothing is shared


def test_a_resume_is_exact_with_dropout_and_a_buffer_that_changes(tmp_path):
    options = {"model": lambda: Mixer(dropout=0.5, counts=True), "train_data": RECORDS}
    train(run_config(tmp_path / "whole", None), **options)
    train(run_config(tmp_path / "cut", None), stop_at=1, **options)
    torch.manual_seed(99)
    state = torch.get_rng_state()
    train(run_config(tmp_path / "cut", None), **options)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    assert torch.get_rng_state().equal(state)
    train(run_config(tmp_path / "plain", None), model=lambda: Mixer(counts=True), train_data=RECORDS)
    assert logged(tmp_path / "plain")[0] != logged(tmp_path / "whole")[0]


def test_the_policy_sets_each_dtype_and_frozen_weights_are_not_saved(tmp_path):
    seen = []
    config = tiny_config(tmp_path, None, {"precision.policy": "bf16-mixed", "data.eval_fraction": 0.1})
    with Trainer(config, model=lambda: Mixer(frozen=True).double()) as trainer:
        mixer = trainer.model.module
        mixer.blocks[1].register_forward_hook(lambda _, inputs, output: seen.append(output.dtype))
        trainer.fit()
        assert (mixer.embedding.weight.dtype, mixer.head.weight.dtype) == (torch.bfloat16, torch.float32)
    assert set(seen) == {torch.bfloat16} and len(logged(tmp_path, "eval_loss")) == 2
    names = [name for part, name in saved_tensors(tmp_path) if part == "model"]
    assert "module.head.weight" in names and "module.embedding.weight" not in names


def test_dpo_starts_at_its_reference(tmp_path):
    pairs = [{"prompt": f"{n}?", "chosen": "aye", "rejected": "no"} for n in range(8)]
    config = tiny_config(tmp_path, None, {"train.objective": "dpo"})
    steps = train(config, model=Mixer, train_data=pairs)
    assert steps[0].loss == pytest.approx(0.693147, abs=1e-5) and steps[-1].loss < 0.69


def test_a_run_is_tied_to_its_factory(tmp_path):
    def other_base():
        mixer = Mixer(frozen=True)
        mixer.embedding.weight[5, 0] += 1
        return mixer

    config = tiny_config(tmp_path)
    train(config, stop_at=1, model=lambda: Mixer(frozen=True))
    with pytest.raises(ConfigError, match="the base model is not what the run"):
        Trainer(config, model=other_base)
    with pytest.raises(ConfigError, match=r"was trained with Trainer\(model"):
        Trainer(config)
    for opening in load_model, lambda run: export(run, tmp_path / "out"):
        with pytest.raises(ModelError, match="a program's own model"):
            opening(tmp_path)
    with Trainer(config, model=lambda: Mixer(frozen=True)) as trainer:
        with pytest.raises(UserError, match="cannot generate"):
            trainer.generate(["Hi"])
        assert trainer.step == 1


@pytest.mark.parametrize(
    "overrides",
    [
        {"adapter.also_train": ["norm"]},
        {"adapter.init_from": "someone/adapter"},
        {"adapter.rank": 4, "model.add_tokens": ["<new>"]},
        {"adapter.rank": 4, "model.quantize": "nf4"},
        {"eval.prompts": ["Hi"]},
        {"eval.metrics": ["exact_match"]},
        {"parallel.compile": True},
        {"precision.policy": "fp8-mixed"},
    ],
)
def test_what_needs_our_own_model_is_refused_before_the_factory_runs(tmp_path, overrides):
    with pytest.raises(ConfigError, match=r"ith Trainer\(model=...\)"):
        Trainer(tiny_config(tmp_path, None, overrides), model=pytest.fail)


def changed(**attributes):
    mixer = Mixer()
    for name, value in attributes.items():
        setattr(mixer, name, value)
    return mixer


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (Mixer(), "a function that makes the module"),
        (dict, "must return an nn.Module"),
        (lambda: changed(head=None), "needs a `head`"),
        (lambda: changed(blocks=None), "needs `blocks`"),
        (lambda: Mixer().to("meta"), "has no values"),
        (lambda: Mixer().requires_grad_(False), "no parameter that requires a gradient"),
        (lambda: changed(gain=nn.Parameter(torch.ones(()))), "cannot shard Mixer's gain"),
        (lambda: changed(forward=lambda batch: batch.tokens[None, :, None]), "a hidden state for each"),
    ],
)
def test_a_module_that_cannot_train_is_refused_by_name(tmp_path, factory, message):
    with pytest.raises(UserError, match=message):
        train(tiny_config(tmp_path), model=factory)


def test_an_adapter_resumes_exactly_with_dropout_and_starts_a_second_stage(tmp_path):
    def config(name, **overrides):
        return run_config(tmp_path / name, None, {"adapter.rank": 2, "adapter.dropout": 0.5} | overrides)

    options = {"model": Mixer, "train_data": RECORDS}
    first = train(config("whole"), **options)
    train(config("cut", **{"parallel.recompute": "full"}), stop_at=1, **options)
    train(config("cut", **{"parallel.recompute": "full"}), **options)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    assert train(config("plain", **{"adapter.dropout": 0.0}), **options)[1].loss != first[1].loss

    saved = {name: x for (part, name), x in saved_tensors(tmp_path / "whole").items() if part == "adapter"}
    assert set(saved) == {f"module.blocks.{block}.0.lora_{matrix}" for block in "01" for matrix in "AB"}
    with Trainer(config("second", **{"checkpoint.init_from": str(tmp_path / "whole")}), **options) as trainer:
        assert all(trainer.model.get_parameter(name).full_tensor().equal(x) for name, x in saved.items())


def test_targets_that_name_no_layer_of_the_module_are_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"'q_proj', which names no layer.*One is blocks\.1\.0"):
        Trainer(tiny_config(tmp_path, None, {"adapter.targets": ["q_proj"]}), model=Mixer)


def start_example(config, out, ranks):
    file = out.with_name(f"{Path(config.run.dir).name}.toml")  # whose run is runs/NAME
    file.write_text(config.to_toml())

    def example():
        with chdir(out.parent), patch("sys.argv", [str(EXAMPLE), str(file), str(out)]):
            runpy.run_path(str(EXAMPLE))

    if ranks == 1:
        example()
    else:
        run_ranks(ranks, example, join=False)


def run_example(tmp_path, source, overrides, ranks):
    """Run the example in a template of the user's. It saves into tmp_path / "out"."""
    data = tmp_path / "data.jsonl"
    data.write_text("".join(f'{{"input_ids": {record["input_ids"]}}}\n' for record in RECORDS))
    (tmp_path / "my.jinja").write_text(TEMPLATE)
    keys = {"data.train": str(data), "optimizer.lr": 1e-3, "model.chat_template": str(tmp_path / "my.jinja")}
    config = run_config(tmp_path / "runs" / "my", source, keys | overrides)
    with pytest.raises(ModelError, match=re.escape(str(EXAMPLE))):
        Trainer(config)
    start_example(config, tmp_path / "out", ranks)
    tokenizer = open_tokenizer(tmp_path / "out")
    assert tokenizer.templates == {"default": TEMPLATE}
    stops = json.loads((tmp_path / "out" / "generation_config.json").read_text())["eos_token_id"]
    assert stops[:1] == tokenizer.encode("<|endoftext|>")
    return config


def assert_follows(reference, config):
    expected = plain_loop(reference, config)
    assert logged(Path(config.run.dir)) == pytest.approx(expected[::2], rel=1e-4)
    assert logged(Path(config.run.dir), "grad_norm") == pytest.approx(expected[1::2], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "ranks"), [(GEMMA2, 1), (LLAVA, 2)], ids=["gemma2", "llava"])
def test_the_example_follows_transformers_and_saves_the_model(tmp_path, settings, ranks):
    source, out = write_family(tmp_path / "source", settings), tmp_path / "out"
    (source / "preprocessor_config.json").write_text("{}")
    reference = reference_model(source)
    assert_follows(reference, run_example(tmp_path, source, {}, ranks))
    saved = reference_model(out)
    assert difference(saved, reference) < 1e-3 < 0.1 * difference(saved, reference_model(source))
    if settings is LLAVA:
        before, after = tensors_in(source), tensors_in(out)
        towers = [name for name in before if "vision_tower" in name or "projector" in name]
        assert towers and all(after[name].equal(before[name]) for name in towers)
        assert (out / "preprocessor_config.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "adapter", "ranks"),
    [(GEMMA2, {"dora": True}, 2), (LLAVA, {"rslora": True, "rank_pattern": {"v_proj": 2}}, 1)],
    ids=["gemma2", "llava"],
)
def test_the_examples_adapter_trains_and_loads_as_pefts(tmp_path, settings, adapter, ranks):
    from peft import PeftModel

    source, out = write_family(tmp_path / "source", settings), tmp_path / "out"
    config = run_example(tmp_path, source, {"adapter": {"rank": 4} | adapter}, ranks)

    def in_peft():
        with no_warnings():
            return PeftModel.from_pretrained(reference_model(source), out, is_trainable=True)

    trained = in_peft()
    # The same run before its first step has the adapter's starting values, from which PEFT trains too.
    start = config.replace({"run.dir": str(tmp_path / "runs" / "start"), "train.steps": 0})
    start_example(start, out, ranks=1)
    reference = in_peft()
    assert difference(reference, reference_model(source)) < 1e-5
    assert_follows(reference, config)
    assert difference(trained, reference) < 1e-3 < 0.1 * difference(trained, reference_model(source))
