"""Tiles, a kept attention output and offloading change memory and speed only."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.tensor_memory import tensor_memory
from tests.support.flash import FlashOnTheCpu
from tests.support.llamas import (
    EXPERTS,
    FUSED,
    GEMMA,
    PHI,
    PLAIN,
    assert_near,
    loss_and_gradients,
    loss_sum,
    padding,
    random_batch,
    random_llama,
    set_recompute,
)
from torchft.kernels.attention import flash_attention
from torchft.model import offload
from torchft.model.moe import ExpertLoad

MODELS = {
    "full": {"qkv_bias": True, "tie_embeddings": True},
    "qlora with dropout": {"adapter": {"dropout": 0.2}, "quantize": True},
    "some adapted": {"adapter": {"targets": ["up_proj"], "also_train": ["norm"]}},
    "gemma": GEMMA,
    "phi with dora": PHI | {"adapter": {"dora": True, "dropout": 0.2}},
    "experts": EXPERTS,
}
LEANEST = {"tile_tokens": 13, "keep_attention": True, "offload_activations": True}


@pytest.mark.parametrize("kernels", [FUSED, PLAIN], ids=["fused", "plain"])
@pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)
def test_no_loss_or_gradient_changes(options, kernels, monkeypatch):
    monkeypatch.setattr(offload, "PIECE_BYTES", 2**12)
    llama, batch = random_llama(kernels=kernels, **options), random_batch(seed=3)
    assert len(batch.row_nodes) < batch.nodes
    expected = loss_and_gradients(llama, batch)
    for how in LEANEST, *({key: value} for key, value in LEANEST.items()):
        set_recompute(llama, "full", **how)
        assert_near(loss_and_gradients(llama, batch), expected)


def test_tiles_work_without_gradients_and_on_a_padding_batch():
    llama, batch = random_llama(adapter={"dropout": 0.5}), random_batch()
    with torch.no_grad():
        expected = llama(batch)
        set_recompute(llama, "full", **LEANEST | {"tile_tokens": 1})
        assert_near([llama(batch)], [expected])
    assert not any(value.any() for value in loss_and_gradients(llama, padding()).values())


def test_each_tile_counts_toward_the_experts_load():
    llama, batch, counts = random_llama(**EXPERTS), random_batch(), []
    for mode in ("none", "full", "full"):
        set_recompute(llama, mode, **LEANEST)
        load = ExpertLoad()
        llama(batch, loss_sum, expert_load=load).backward()
        counts.append(load.tokens.tolist())
    assert counts[0] == counts[1] == counts[2]


def test_a_block_with_a_hook_sees_whole_micro_batches():
    llama, batch, seen = random_llama(), random_batch(), set()
    expected = loss_and_gradients(llama, batch)
    llama.blocks[0].mlp.register_forward_hook(lambda module, inputs, output: seen.add(len(output)))
    set_recompute(llama, "full", **LEANEST)
    assert_near(loss_and_gradients(llama, batch), expected)
    assert seen == {batch.nodes}


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.__name__] += 1
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("keep", [False, True])
def test_attention_runs_once_where_its_output_is_kept(keep):
    llama, batch = random_llama(), random_batch()
    expected = loss_and_gradients(llama, batch)
    llama.execution.kernels = replace(FUSED, attention=flash_attention)
    set_recompute(llama, "full", **LEANEST | {"keep_attention": keep})
    with FlashOnTheCpu(), Calls() as calls:
        assert_near(loss_and_gradients(llama, batch), expected)
    assert calls.counts["_flash_attention_forward.default"] == (1 if keep else 2) * llama.args.n_layers


@pytest.mark.parametrize("hooked", [False, True])
def test_only_the_last_blocks_input_stays_on_the_device(hooked, monkeypatch):
    llama, batch, held = random_llama(n_layers=5), random_batch((40,)), []
    for block in llama.blocks if hooked else []:
        block.mlp.register_forward_hook(lambda *_: None)
    for offloads in (False, True):
        set_recompute(llama, "full", tile_tokens=30, offload_activations=offloads)
        with tensor_memory() as memory:
            monkeypatch.setattr(offload, "host_buffer", lambda like: memory.exclude(torch.empty_like(like)))
            loss = llama(batch, loss_sum)
            held.append(memory.now)
            loss.backward()
    assert held[0] - held[1] == 4 * batch.nodes * llama.args.dim * 4
