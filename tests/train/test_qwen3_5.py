"""What is special to Qwen3.5. test_families.py compares it with transformers as it does every family."""

import json
from random import Random

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness import planned_runs
from tests.support.data import chat, open_tokenizer, sequences, stock_template, supervised_texts, tokenize
from tests.support.exports import edit_json
from tests.support.families import FAMILIES, QWEN_3_5, RECORDS, run_config, write_family
from tests.support.llamas import FUSED, assert_near, example, loss_and_gradients
from tests.support.reference import (
    assert_same_bits,
    difference,
    logits,
    reference_loss,
    reference_model,
    tensors_in,
    with_adapter,
)
from tests.support.runs import assert_same_run, train
from torchft import ConfigError, ModelError, export, load_model
from torchft.data.loader import build_micro_batch
from torchft.formats.hf_config import args_from_config
from torchft.memory.job import Job
from torchft.memory.planner import Plan
from torchft.model import delta_rule
from torchft.model.build import trainable_shapes
from torchft.precision import POLICIES
from torchft.pretrained.spec import open_spec


def random_tree(draw):
    """Sequences that each leave an earlier one, mostly one to three tokens after that one's own fork."""
    tree = [([draw.randrange(256) for _ in range(draw.randint(2, 20))], 0)]
    for _ in range(7):
        parent, fork = draw.choice(tree)
        fork = min(draw.choice([0, fork, fork + 1, fork + 1, fork + 2, fork + 3, len(parent)]), len(parent))
        tree.append((parent[:fork] + [draw.randrange(256) for _ in range(draw.choice([2, 3, 4, 13]))], fork))
    return [ids for ids, _ in tree]


@pytest.mark.slow
def test_random_prefix_trees_give_each_sequence_what_transformers_gives_it_alone(family, monkeypatch):
    monkeypatch.setattr(delta_rule, "CHUNK_TOKENS", 5)
    ours = load_model(family("qwen3_5_text"), device="cpu").requires_grad_()
    ours.execution.kernels = FUSED
    theirs = reference_model(family("qwen3_5_text"))
    short_parents = 0
    for seed in range(6):
        tree = random_tree(Random(seed))
        batch = build_micro_batch([example(i, ids) for i, ids in enumerate(tree)], share=True, seed=0)
        short_parents += sum(
            each.stop - each.start < 3 and each.end > each.stop for each in batch.paths.segments
        )
        with torch.no_grad():
            found = ours(batch)
        for index, ids in enumerate(tree):
            expected = logits(theirs, torch.tensor(ids[:-1]))
            error = (found[batch.target_sequences == index] - expected).abs().max()
            assert error < 1e-5 * expected.abs().max(), seed
        theirs.zero_grad()
        loss = reference_loss(theirs, list(map(torch.tensor, tree)), prompt=1)
        loss.backward()
        gradients = {name: weight.grad for name, weight in theirs.named_parameters()}
        assert_near(loss_and_gradients(ours, batch), gradients | {"loss": loss}, 1e-4)
    assert short_parents > 10


@pytest.mark.slow
def test_real_configs_have_transformers_parameters(public_data, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    files = sorted((public_data / "current_configs").glob("qwen3.5*.json"))
    assert files
    for file in files:
        (tmp_path / "config.json").write_bytes(file.read_bytes())
        with torch.device("meta"):
            theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path).text_config)
        expected = {}
        for name, weight in theirs.named_parameters():
            if ".experts." in name:
                expected[f"{name}.weight"] = weight.flatten(0, 1).shape
            else:
                expected[name] = weight.shape
        assert trainable_shapes(args_from_config(json.loads(file.read_text()), file), None) == expected


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"linear_num_key_heads": 3}, "linear_num_key_heads must divide"),
        ({"layer_types": ["linear_attention", "sliding_attention", "full_attention"]}, "layer_types"),
        ({"linear_allow_neg_eigval": True}, "linear_allow_neg_eigval"),
    ],
)
def test_another_variant_is_refused_by_name(changes, named):
    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    with pytest.raises(ModelError, match=named):
        args_from_config(sizes | QWEN_3_5 | changes, "config.json")


@pytest.mark.parametrize("template", ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8"])
def test_the_real_templates_supervise_just_the_replies(template):
    def learned(record, **template_args):
        tokenizer = open_tokenizer(template=stock_template(template), template_args=template_args)
        (sequence,) = sequences(tokenize([record], tokenizer))
        return supervised_texts(sequence, tokenizer)

    two_turns = chat("First?", "One.", "Second?", "Two.")
    two_turns["messages"].insert(0, {"role": "system", "content": "Be brief."})
    assert learned(two_turns, enable_thinking=False) == ["One.<|im_end|>", "Two.<|im_end|>"]
    reasoned = chat("First?", "One.")
    reasoned["messages"][-1]["reasoning_content"] = "Count."  # the prompt ends in <think>
    assert learned(reasoned, enable_thinking=True) == ["Count.\n</think>\n\nOne.<|im_end|>"]


def test_an_adapter_covers_deltanet_unless_its_targets_say_otherwise(family, tmp_path):
    def targets(**adapter):
        config = run_config(tmp_path, family("qwen3_5_text"), {"adapter": adapter})
        return set(open_spec(config).config.adapter.targets)

    assert targets() == targets(targets="all-linear") >= {"in_proj_qkv", "in_proj_z", "out_proj", "q_proj"}
    assert targets(targets=["q_proj", "in_proj_a"]) == {"q_proj", "in_proj_a"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_5_text"])
def test_a_default_adapter_resumes_exactly_and_its_merge_keeps_the_untrained_parts(tmp_path, name):
    source = write_family(tmp_path / "source", FAMILIES[name])
    mtp = {"mtp.fc.weight": torch.randn(4, 8), "mtp.layers.0.mlp.experts.0.up_proj.weight": torch.randn(3, 4)}
    save_file(load_file(source / "model.safetensors") | mtp, source / "model.safetensors", {"format": "pt"})
    if name == "qwen3_5_text":
        edit_json(source / "config.json", mtp_num_hidden_layers=1)
    settings = {"adapter.rank": 4, "adapter.also_train": ["norm"], "train.steps": 2, "optimizer.lr": 0.01}
    train(run_config(tmp_path / "whole", source, settings), train_data=RECORDS)
    for stop_at in 1, None:
        train(run_config(tmp_path / "run", source, settings), stop_at=stop_at, train_data=RECORDS)
    assert_same_run(tmp_path / "whole", tmp_path / "run")

    ours, adapter = load_model(tmp_path / "run", device="cpu"), export(tmp_path / "run", tmp_path / "adapter")
    merged = export(tmp_path / "run", tmp_path / "merged", merge=True)
    assert any("in_proj_qkv.lora_B" in key for key in tensors_in(adapter))
    assert difference(ours, reference_model(source)) > 0.01
    assert difference(ours, with_adapter(reference_model(source), adapter)) < 1e-5
    assert difference(ours, reference_model(merged)) < 1e-5
    untrained = [
        {key: x for key, x in tensors_in(folder).items() if key.startswith(("mtp.", "model.visual."))}
        for folder in (merged, source)
    ]
    assert_same_bits(*untrained)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"parallel.recompute": "none"}, {"adapter.rank": 8}], ids=["full", "lora"]
)
def test_its_plan_is_within_a_tenth_of_a_real_run(settings, tmp_path):
    shape = QWEN_3_5 | {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_value_heads": 8}
    settings = settings | {"train.steps": 2, "train.global_batch_size": 2}
    planned, measured = planned_runs.planned_and_measured(
        planned_runs.small_config(tmp_path, shape, settings)
    )
    assert planned == pytest.approx(measured, rel=0.1)


def test_context_parallelism_is_refused_by_name(family, tmp_path):
    spec = open_spec(run_config(tmp_path, family("qwen3_5_text"), {"parallel.context": 2}))
    with pytest.raises(ConfigError, match=r"parallel\.context.*deltanet layers"):
        Plan.of(Job(spec.config, spec.args, POLICIES["fp32"], 2, "cuda", 4096, 2**34))
