"""Hooks and replaced submodules take effect as they do in transformers, although the model is fused."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.llamas import (
    EXPERTS,
    FUSED,
    PLAIN,
    assert_near,
    example,
    loss_and_gradients,
    loss_sum,
    random_batch,
    random_llama,
    set_recompute,
)
from tests.support.ranks import run_ranks
from tests.support.reference import TOKENS, reference_loss, reference_model, reference_of
from tests.support.runs import tiny_config
from torchft import Trainer, UserError
from torchft.data.loader import build_micro_batch
from torchft.kernels.fused_block import FusedBlock
from torchft.model.execution import Kernels
from torchft.model.linear import linears
from torchft.model.moe import ExpertLoad

SEQUENCES = [torch.cat([TOKENS[:6], TOKENS[start : start + 9]]) % 97 for start in (10, 20)]
BATCH = build_micro_batch(
    [example(i, ids.tolist(), prompt=8) for i, ids in enumerate(SEQUENCES)], share=True, seed=0
)
IN_A_BLOCK = [
    *("self_attn", "mlp", "input_layernorm", "post_attention_layernorm"),
    *(f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")),
    *(f"mlp.{name}" for name in ("gate_proj", "up_proj", "down_proj")),
]
PARTS = [
    *(f"model.layers.1.{name}" for name in IN_A_BLOCK),
    "model.layers.0.mlp.up_proj",
    "model.norm",
    "lm_head",
]


def bend(module, inputs, output):
    """Not a factor, which a norm after it would undo."""
    return (bend(module, inputs, output[0]), *output[1:]) if isinstance(output, tuple) else 3 * output + 0.5


class Bent(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return bend(self, args, self.inner(*args, **kwargs))


def hook(model, name):
    model.get_submodule(name).register_forward_hook(bend)


def pre_hook(model, name):
    model.get_submodule(name).register_forward_pre_hook(lambda _, inputs: (inputs[0] + 0.5,))


def backward_hook(model, name):
    model.get_submodule(name).register_full_backward_hook(lambda _, grads, __: (3 * grads[0],))


def wrap(model, name):
    model.set_submodule(name, Bent(model.get_submodule(name)))


def remove(model, name):
    model.set_submodule(name, nn.Identity())


def patch_forward(model, name):
    module = model.get_submodule(name)
    module.forward = lambda x, forward=module.forward: 3 * forward(x)


CHANGES = [
    *((change, name) for change in (hook, wrap) for name in PARTS),
    *((change, "model.layers.1.mlp") for change in (pre_hook, backward_hook, remove, patch_forward)),
    (remove, "model.layers.0.input_layernorm"),
    (wrap, "model.layers.0"),
]


@pytest.mark.parametrize("change, name", CHANGES)
def test_a_change_has_the_effect_that_it_has_in_transformers(change, name):
    llama = random_llama(qk_norm=True)
    reference, before = reference_of(llama, "qwen3"), loss_and_gradients(llama, BATCH)
    for model in (llama, reference):
        change(model, name)
    loss = reference_loss(reference, SEQUENCES, prompt=8)
    loss.backward()
    found = loss_and_gradients(llama, BATCH)
    assert_near(found, {"loss": loss} | {name: w.grad for name, w in reference.named_parameters()}, 1e-4)
    assert not found["model.embed_tokens.weight"].allclose(before["model.embed_tokens.weight"], rtol=0.01)
    assert llama.flops(BATCH) > 0


def test_only_the_hooked_block_leaves_its_kernel_and_only_while_it_is_hooked():
    llama, fused = copy.deepcopy(random_llama()), []

    class Noting(FusedBlock):
        def __call__(self, block, x, context):
            fused.append(llama.blocks.index(block))
            return super().__call__(block, x, context)

    llama.execution.kernels = Kernels(block=Noting())
    with llama.blocks[0].mlp.register_forward_hook(bend), llama.blocks[1].register_forward_hook(bend):
        llama(BATCH)
    llama(BATCH)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        llama(BATCH)
    assert fused == [1, 0, 1]


def test_a_hook_that_only_looks_sees_every_token_and_changes_no_dropout_mask():
    llama, batch, seen = random_llama({"dropout": 0.3}, quantize=True), random_batch(seed=5), []
    expected = loss_and_gradients(llama, batch)
    for layer in linears(llama):
        layer.register_forward_hook(lambda _, inputs, output: seen.append(len(output)))
    assert_near(loss_and_gradients(llama, batch), expected)
    assert seen == [batch.nodes] * 14


def test_wrappers_that_pass_on_the_input_alone_change_no_dropout_mask_and_no_load():
    llama = random_llama({"dropout": 0.3, "targets": ["q_proj", "o_proj"]}, **EXPERTS)
    batch = random_batch(seed=5)

    def results():
        load = ExpertLoad()
        llama.zero_grad()
        llama(batch, loss_sum, expert_load=load).backward()
        return [load.tokens, *(weight.grad for weight in llama.parameters() if weight.requires_grad)]

    expected = results()
    for block in llama.blocks:
        attention = block.self_attn
        attention.q_proj, attention.o_proj = nn.Sequential(attention.q_proj), nn.Sequential(attention.o_proj)
        block.mlp = nn.Sequential(block.mlp)
    for mode in ("none", "full"):
        set_recompute(llama, mode)
        assert_near(results(), expected)


def test_a_users_own_checkpointing_works_and_is_refused_where_it_would_change_a_dropout_mask():
    def checkpointed(llama):
        for block in llama.blocks:
            block.mlp.forward = partial(checkpoint, block.mlp.forward, use_reentrant=False)
        return loss_and_gradients(llama, BATCH)

    assert_near(checkpointed(random_llama({})), loss_and_gradients(random_llama({}), BATCH))
    with pytest.raises(UserError, match=r"around model\.layers\.1\.mlp.*parallel\.recompute"):
        checkpointed(random_llama({"dropout": 0.3}))


@pytest.mark.parametrize("how", ["fused", "plain", "wrapped", "in tiles"])
def test_with_the_adapter_off_a_model_is_its_base(how):
    options = EXPERTS | {"dense_layers": (0,), "kernels": PLAIN if how == "plain" else FUSED}
    llama = random_llama({"targets": [".*"], "train_tokens": [int(BATCH.tokens[0])]}, **options)
    base = random_llama(**options)
    base.load_state_dict({name: llama.get_parameter(name) for name in base.state_dict()})
    if how == "wrapped":
        for name in ("model.embed_tokens", "model.layers.0.mlp.up_proj", "model.layers.1.mlp", "lm_head"):
            llama.set_submodule(name, nn.Sequential(llama.get_submodule(name)))
    if how == "in tiles":
        set_recompute(llama, "full", tile_tokens=7)
    adapted = llama(BATCH)
    head = llama(BATCH, lambda _, head: head, adapter=False)  # it is lazy, and is used after the call
    assert_near([head.logits(), head.loss_sum()], [base(BATCH), base(BATCH, loss_sum)])
    assert llama(BATCH).equal(adapted) and not adapted.allclose(base(BATCH), atol=0.1)


def test_a_users_random_module_draws_the_same_when_it_is_recomputed():
    llama, results = random_llama(), []
    llama.blocks[0].mlp = nn.Sequential(llama.blocks[0].mlp, nn.Dropout(0.5))
    for mode in ("none", "full"):
        llama.execution.recompute = mode
        torch.manual_seed(0)
        results.append(loss_and_gradients(llama, BATCH))
    assert_near(*results, 0)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_trainer_with_tripled_up_projections_has_the_loss_of_transformers(tiny_model, tmp_path, ranks):
    sequences = list(TOKENS.view(2, -1))

    def triple(model):
        for name, module in model.named_modules():
            if name.endswith("up_proj"):
                module.register_forward_hook(lambda _, inputs, output: 3 * output)
        return model

    def first_step():
        records = [{"input_ids": ids.tolist()} for ids in sequences]
        with Trainer(tiny_config(tmp_path, tiny_model, {"train.steps": 1}), train_data=records) as trainer:
            triple(trainer.model)
            return next(trainer.steps())

    metrics = first_step() if ranks == 1 else run_ranks(ranks, first_step)[0]
    reference = triple(reference_model(tiny_model))
    loss = reference_loss(reference, sequences, prompt=1) / (len(TOKENS) - 2)
    loss.backward()
    norm = nn.utils.get_total_norm([weight.grad for weight in reference.parameters()])
    assert (metrics.loss, metrics.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
