"""Gemma 4 beside transformers and PEFT, on sequences that share prefixes and outgrow the window."""

import json
import os
from functools import cache

import pytest
import torch

from harness import planned_runs
from tests.support.families import ON_EXPERTS, RECORDS, SEQUENCES, numbers_of, plain_loop, run_config
from tests.support.gemma4 import VARIANTS, add_unused_projections, write_gemma4
from tests.support.llamas import assert_near, example, loss_and_gradients, replies, set_recompute
from tests.support.ranks import run_ranks
from tests.support.reference import (
    TOKENS,
    assert_same_bits,
    difference,
    reference_loss,
    reference_model,
    tensors_in,
    with_adapter,
    write_adapter,
)
from tests.support.runs import assert_same_run, train
from torchft import export, load_model
from torchft.data.loader import build_micro_batch
from torchft.kernels.attention import cpu_attention
from torchft.kernels.fused_gemma4 import FusedGemma4Block
from torchft.kernels.fused_loss import FusedLoss
from torchft.model.execution import Kernels

ALL = bool(os.environ.get("TORCHFT_TEST_ALL_FAMILIES"))
KERNELS = [Kernels(), Kernels(cpu_attention, FusedGemma4Block(), FusedLoss())]
BATCH = build_micro_batch([example(i, ids.tolist()) for i, ids in enumerate(SEQUENCES)], share=True, seed=0)

each_variant = pytest.mark.parametrize("variant", VARIANTS)
only_with_all = pytest.mark.skipif(not ALL, reason="needs TORCHFT_TEST_ALL_FAMILIES")


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return cache(lambda variant: write_gemma4(tmp_path_factory.mktemp(variant), variant))


@pytest.mark.slow
@each_variant
def test_logits_and_greedy_replies_equal_transformers(gemma, variant):
    ours, theirs = load_model(gemma(variant), device="cpu"), reference_model(gemma(variant))
    prompts = [TOKENS[:21].tolist(), TOKENS[:29].tolist(), SEQUENCES[3].tolist(), TOKENS[:3].tolist()]
    options = {"max_new_tokens": 7, "eos_token_id": None}
    expected = [
        theirs.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :].tolist()
        for ids in (torch.tensor([each]) for each in prompts)
    ]
    for kernels in KERNELS:
        ours.execution.kernels = kernels
        assert replies(ours, prompts, 7, budget=(10**4, 16)) == expected
        assert difference(ours, theirs) < 1e-5


@pytest.mark.slow
@each_variant
def test_every_gradient_equals_transformers_however_the_blocks_run(gemma, variant):
    ours, theirs = load_model(gemma(variant), device="cpu").requires_grad_(), reference_model(gemma(variant))
    loss = reference_loss(theirs, SEQUENCES, prompt=1)
    loss.backward()
    expected = {"loss": loss}
    for key, weight in theirs.named_parameters():
        if weight.grad is not None:  # a tower has none
            key = key.replace("language_model.", "")
            expected |= (
                {f"{key}.weight": weight.grad.flatten(0, 1)} if ".experts." in key else {key: weight.grad}
            )
    ways = [
        ("none", {}),
        ("full", {}),
        ("selective", {"tile_tokens": 50}),
        ("full", {"keep_attention": True}),
    ]
    for kernels in KERNELS:
        ours.execution.kernels = kernels
        for mode, how in ways:
            set_recompute(ours, mode, **how)
            found = loss_and_gradients(ours, BATCH)
            assert_near({name: x for name, x in found.items() if x is not None}, expected, 1e-4)


@pytest.mark.slow
def test_the_cap_comes_before_the_temperature(gemma):
    ours, theirs = load_model(gemma("12B"), device="cpu").requires_grad_(), reference_model(gemma("12B"))
    logits = theirs(TOKENS[None, :-1]).logits[0]
    loss = torch.nn.functional.cross_entropy(logits / 0.6, TOKENS[1:], reduction="sum")
    loss.backward()
    batch = build_micro_batch([example(0, TOKENS.tolist())], share=True, seed=0)
    for kernels in KERNELS:
        ours.execution.kernels = kernels
        found = loss_and_gradients(ours, batch, lambda _, head: -head.log_probs(0.6).sum())
        assert_near(
            [found["loss"], found["model.embed_tokens.weight"]], [loss, theirs.lm_head.weight.grad], 1e-4
        )
        assert_near([ours(batch, lambda _, head: head.logits(torch.mm))], [logits])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "method"),
    [(variant, method) for variant in VARIANTS for method in ("full", "adapter")]
    if ALL
    else [("text", "full")],
)
def test_steps_and_exports_equal_transformers_and_peft(gemma, tmp_path, variant, method):
    source = gemma(variant)
    options = {}
    if method == "full":
        reference = reference_model(source)
    else:
        targets = {"target_modules": r"(?!.*(vision|audio)).*(proj|per_layer_input_gate|_projection)"}
        if variant in ("26B", "text"):
            targets["target_parameters"] = ON_EXPERTS
        reference = write_adapter(tmp_path / "start", source, **targets)
        options = {"adapter.init_from": str(tmp_path / "start")}
    # In fp64, so that the reference's own rounding, which Adam magnifies, takes none of the tolerance.
    reference.double().set_experts_implementation("eager")
    config = run_config(tmp_path / "run", source, options | {"optimizer.lr": 1e-3})
    expected = pytest.approx(plain_loop(reference, config), rel=1e-4)

    on_three = config.replace({"run.dir": str(tmp_path / "three"), "parallel.recompute": "selective"})
    found = run_ranks(3, lambda: train(on_three, train_data=RECORDS))[0]
    steps = train(config, train_data=RECORDS)
    assert numbers_of(steps) == expected and numbers_of(found) == expected
    assert steps[0].computed_tokens < steps[0].tokens - 25
    assert steps[0].expert_load == found[0].expert_load

    folder = export(tmp_path / "three", tmp_path / "export")
    ours = load_model(tmp_path / "three", device="cpu")
    assert difference(ours, reference) < 1e-4
    if method == "adapter":
        assert difference(ours, with_adapter(reference_model(source), folder)) < 1e-5
        folder = export(folder, tmp_path / "merged", merge=True)
    assert difference(ours, reference_model(folder)) < 1e-5


@pytest.mark.slow
@only_with_all
@pytest.mark.parametrize(
    "layout",
    [
        {"parallel.context": 2},
        {"parallel.recompute": "full", "parallel.keep_attention": True, "parallel.offload_activations": True},
        {"parallel.offload_embedding": True, "parallel.reshard_after_forward": True},
    ],
    ids=["context", "offloaded", "table on the host"],
)
def test_qlora_is_the_same_in_any_layout(gemma, tmp_path, layout):
    qlora = {"model.quantize": "nf4", "adapter.targets": ["q_proj", "k_proj", "per_layer_model_projection"]}
    expected = numbers_of(train(run_config(tmp_path / "one", gemma("E2B"), qlora), train_data=RECORDS))
    config = run_config(tmp_path / "two", gemma("E2B"), qlora | layout)
    found = run_ranks(2, lambda: train(config, train_data=RECORDS))[0]
    assert numbers_of(found) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@only_with_all
def test_a_resume_is_exact(gemma, tmp_path):
    whole, resumed = (
        run_config(tmp_path / run, gemma("text"), {"train.steps": 2}) for run in ("whole", "resumed")
    )
    train(whole, train_data=RECORDS)
    for stop_at in 1, None:
        train(resumed, stop_at=stop_at, train_data=RECORDS)
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS if ALL else ["E2B"])
def test_untrained_weights_come_back_bit_for_bit(tmp_path, variant):
    source = write_gemma4(tmp_path / "source", variant, torch.bfloat16)
    if variant == "E2B":
        add_unused_projections(source)
        assert any(tensor.ndim == 0 for tensor in tensors_in(source).values())  # the audio tower's bounds
    train(run_config(tmp_path / "run", source, {"train.steps": 0}), train_data=RECORDS)
    assert_same_bits(tensors_in(export(tmp_path / "run", tmp_path / "export")), tensors_in(source))


@pytest.mark.slow
@only_with_all
@pytest.mark.parametrize("init", ["pretrained", "random"])
def test_an_added_token_gets_a_row_in_both_tables(gemma, tmp_path, init):
    tokens = [f"<added {i}>" for i in range(70)]
    options = {"model.add_tokens": tokens, "model.init": init, "train.steps": 1}
    train(run_config(tmp_path / "run", gemma("text"), options), train_data=RECORDS)
    folder = export(tmp_path / "run", tmp_path / "export")
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    assert size > VARIANTS["text"][1]["vocab_size_per_layer_input"]
    ids = torch.cat([TOKENS, torch.tensor([size - 1, 5])])
    assert difference(load_model(tmp_path / "run", device="cpu"), reference_model(folder), ids) < 1e-5


@pytest.mark.slow
def test_the_cards_code_gives_an_adapters_added_token_its_per_layer_row(gemma, tmp_path):
    options = {"model.add_tokens": ["<added>"], "adapter.rank": 4, "train.steps": 0}
    train(run_config(tmp_path / "run", gemma("E2B"), options), train_data=RECORDS)
    scope = {"folder": export(tmp_path / "run", tmp_path / "export")}
    exec((scope["folder"] / "README.md").read_text().partition("```python")[2].partition("```")[0], scope)
    ids = torch.cat([torch.tensor([scope["tokenizer"].convert_tokens_to_ids("<added>")]), TOKENS])
    assert difference(load_model(tmp_path / "run", device="cpu"), scope["model"], ids) < 1e-5


@pytest.mark.slow
def test_a_model_has_nothing_to_learn_from_its_own_capped_logits(gemma, tmp_path):
    options = {"train.objective": "distill", "distill.on_policy": True, "distill.max_tokens": 3}
    options |= {"distill.teacher": str(gemma("12B")), "train.steps": 1}
    (step,) = train(run_config(tmp_path, gemma("12B"), options), train_data=RECORDS)
    assert abs(step.loss) < 1e-5


@pytest.mark.slow
@only_with_all
@pytest.mark.parametrize("method", [{}, {"adapter.targets": ["q_proj", "k_proj", "up_proj", "gate_proj"]}])
@pytest.mark.parametrize("mode", ["none", "full"])
def test_the_plan_is_within_a_tenth_of_a_real_run(tmp_path, method, mode):
    shape = VARIANTS["text"][1] | {"model_type": "gemma4_text", "head_dim": 32, "global_head_dim": 64}
    shape |= {"vocab_size": 512, "vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 32}
    shape |= {"sliding_window": 64, "final_logit_softcapping": 30.0}
    settings = method | {"parallel.recompute": mode, "train.global_batch_size": 4}
    planned, measured = planned_runs.planned_and_measured(
        planned_runs.small_config(tmp_path, shape, settings)
    )
    assert planned == pytest.approx(measured, rel=0.1)
