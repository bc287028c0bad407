"""The start-up check on a Gemma 4: what it chooses, and that it sees a fault in each of Gemma's parts."""

from dataclasses import replace

import pytest
import torch

from tests.support.graphs import Tape
from tests.support.llamas import ARGS, EXPERTS
from torchft.kernels import fused_loss, selection
from torchft.kernels.attention import cpu_attention
from torchft.kernels.fused_gemma4 import FusedGemma4Block
from torchft.kernels.startup_check import Checks
from torchft.model.build import meta_model
from torchft.model.gemma4 import Gemma4Block

GEMMA4 = replace(
    ARGS,
    architecture="gemma4",
    n_layers=4,
    qk_norm=True,
    post_norm=True,
    activation="gelu_tanh",
    attention_scale=1.0,
    logit_softcap=30.0,
    sliding_window=7,
    sliding_layers=(0, 2),
    global_head_dim=32,
    global_kv_heads=1,
    keys_as_values=True,
    borrowing_layers=2,
    per_layer_dim=8,
)


def checks_of(args=GEMMA4, device="cpu", dtype=torch.float32):
    return Checks(args, lambda args: meta_model(args, None), torch.device(device), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, EXPERTS], ids=["dense", "experts"])
def test_every_kernel_passes_and_decoding_can_be_replayed(changes, caplog):
    checks = checks_of(replace(GEMMA4, **changes))
    chosen = selection.select_kernels(checks)
    assert "failed its check" not in caplog.text
    assert chosen.names["global attention"] == "CPU flash" and isinstance(
        chosen.model.block, FusedGemma4Block
    )
    if not changes:  # looped experts cannot be recorded
        assert checks.graph(Tape, chosen.model) is None


def test_heads_of_512_are_not_offered_to_flash_attention():
    wide = replace(GEMMA4, head_dim=256, global_head_dim=512)
    sliding, global_ = (
        list(selection._attention_kernels(checks_of(wide.of_layer(layer), "cuda", torch.bfloat16), True))
        for layer in (0, 1)
    )
    assert "FlashAttention 2" in sliding and global_ == ["memory-efficient"]


def test_a_loss_that_forgets_the_caps_slope_fails(monkeypatch):
    monkeypatch.setattr(fused_loss, "_slope", torch.ones_like)
    assert "gradient" in checks_of().loss(fused_loss.FusedLoss())


def test_a_block_that_loses_the_gradient_of_borrowed_keys_fails():
    class Detaching(FusedGemma4Block):
        def accepts(self, block: Gemma4Block):
            return block.self_attn.borrows

        def __call__(self, block, x, context):
            links = context.links._replace(borrowed=tuple(each.detach() for each in context.links.borrowed))
            return super().__call__(block, x, replace(context, links=links))

    assert "further input 0" in checks_of().block(Detaching(), cpu_attention)
