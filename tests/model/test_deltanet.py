"""Gated DeltaNet's own parts. tests/train/test_qwen3_5.py has the whole model beside transformers."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.support.deltanet import DELTANET, chunk_gated_delta_rule, token_by_token
from tests.support.graphs import Tape
from tests.support.llamas import (
    EXPERTS,
    FUSED,
    PLAIN,
    assert_near,
    checks_for,
    kept_bytes,
    loss_and_gradients,
    random_batch,
    random_llama,
    replies,
    set_recompute,
    some_prompts,
)
from torchft.kernels.fused_block import FusedBlock
from torchft.kernels.linear_attention import fla_delta_rule
from torchft.model import delta_rule
from torchft.model.batch import trace_paths
from torchft.model.delta_rule import Operands, plain_delta_rule
from torchft.model.linear import layer_formats

SHARED_EXPERT = EXPERTS | {"shared_expert_ffn_dim": 64}
TARGETS = ["in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj", "q_proj"]


@pytest.fixture(autouse=True)
def _short_chunks(monkeypatch):
    monkeypatch.setattr(delta_rule, "CHUNK_TOKENS", 8)


@pytest.fixture
def fla(monkeypatch):
    package = SimpleNamespace(chunk_gated_delta_rule=chunk_gated_delta_rule)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", package)
    return package


@pytest.mark.parametrize("kernel", [plain_delta_rule, fla_delta_rule])
@pytest.mark.parametrize("decay", [0.05, 300.0], ids=["slow", "fast"])
def test_the_rule_on_a_tree_is_the_recurrence_on_each_path(kernel, decay, fla):
    shared = [0, 17, 16, 3, 0, 1]
    paths, routes = trace_paths([21, 19, 17, 4, 9, 2], shared)
    nodes = sum(paths.own_lengths)
    torch.manual_seed(0)
    q, k, v = torch.randn(nodes, 2, 6), torch.randn(nodes, 2, 6), torch.randn(nodes, 4, 5)
    log_decay = -decay * torch.rand(nodes, 4) ** 8  # a few tokens forget nearly all, among others that do not
    leaves = [x.requires_grad_() for x in (q, k, v, log_decay, torch.rand(nodes, 4))]
    by_path = [token_by_token(*(x.double()[route] for x in leaves))[0] for route in routes]
    expected = torch.cat([outputs[common:] for outputs, common in zip(by_path, shared, strict=True)])
    found, grad = kernel(Operands(*leaves), paths), torch.randn_like(v)
    assert_near(
        [found, *torch.autograd.grad(found, leaves, grad)],
        [expected, *torch.autograd.grad(expected, leaves, grad.double())],
    )


def test_the_start_up_check_passes_a_right_rule_and_names_one_that_loses_a_parents_state(fla, monkeypatch):
    monkeypatch.setattr("torchft.kernels.startup_check.FEW_TOKENS", 60)
    checks = checks_for(dtype=torch.bfloat16, **DELTANET)
    assert checks.delta_rule(fla_delta_rule) is None
    fla.chunk_gated_delta_rule = lambda *x, **how: chunk_gated_delta_rule(*x, **how | {"initial_state": None})
    assert "the result differs" in checks.delta_rule(fla_delta_rule)


def test_what_backward_keeps_grows_as_the_tokens_do():
    llama = random_llama(**DELTANET)
    short, long = (kept_bytes(llama, random_batch([tokens], prefix=1)) for tokens in (32, 128))
    assert 3 < long / short < 4.2


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"adapter": {"targets": [*TARGETS, "up_proj"], "dropout": 0.3}},
        {"adapter": {"targets": [*TARGETS, "shared_expert.down_proj"], "dora": True}} | SHARED_EXPERT,
        {"adapter": {"targets": TARGETS}, "quantize": True, "delta_value_dim": 16},
        {"adapter": {"targets": TARGETS}},
    ],
    ids=["full", "dropout", "shared expert", "nf4", "joined"],
)
def test_fused_blocks_recomputation_and_tiles_change_no_gradient(settings):
    llama, batch = random_llama(kernels=PLAIN, **DELTANET | settings), random_batch(seed=3)
    expected = loss_and_gradients(llama, batch)
    assert all(map(FUSED.block.accepts, llama.blocks))
    llama.execution.kernels = replace(FUSED, block=FusedBlock(join_weights=True))
    for mode, how in ("none", {}), ("full", {}), ("full", {"tile_tokens": 16, "keep_attention": True}):
        set_recompute(llama, mode, **how)
        assert_near(loss_and_gradients(llama, batch), expected, 1e-4)


def test_the_gates_that_steer_the_recurrence_and_the_shared_expert_are_never_quantized():
    packed = layer_formats(random_llama(**DELTANET | SHARED_EXPERT), "nf4")
    kinds = {name.rpartition(".")[2] for name in packed}
    assert kinds >= {"in_proj_qkv", "in_proj_z", "out_proj", "gate_proj"}
    assert kinds.isdisjoint({"in_proj_a", "in_proj_b", "shared_expert_gate"})


@pytest.mark.slow
@pytest.mark.parametrize("taps", [4, 1])
@torch.no_grad()
def test_it_generates_what_running_the_whole_sequence_again_does(taps):
    llama = random_llama(**DELTANET | {"delta_conv_taps": taps})
    prompts = [*some_prompts(6), [9] * 5, [9] * 6 + [1]]  # forks that are closer than the convolution's reach
    found = replies(llama, prompts, 6)
    for prompt, reply in zip(prompts, found, strict=True):
        assert llama.logits(prompt + reply[:-1])[-6:].argmax(1).tolist() == reply
    llama.execution.kernels = replace(FUSED, graph=Tape)
    assert replies(llama, prompts, 6, budget=(330, 7)) == found
