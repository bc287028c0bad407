"""Hooks and replaced submodules take effect as they do in transformers, although the model is fused."""

import copy

import pytest
import torch
from torch import nn

from tests.support.llamas import assert_near, example, loss_and_gradients, random_batch, random_llama
from tests.support.ranks import run_ranks
from tests.support.reference import TOKENS, reference_loss, reference_model, reference_of
from tests.support.runs import tiny_config
from torchft import Trainer
from torchft.data.loader import build_micro_batch
from torchft.kernels.fused_block import FusedBlock
from torchft.model.execution import Kernels
from torchft.model.linear import linears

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
