"""Generation and attention on a GPU. `pytest --gpu` runs these."""

import logging
import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.support.graphs import counting
from tests.support.llamas import GEMMA, checks_for, random_llama, replies, some_prompts
from tests.support.pages import small_pages
from tests.support.runs import tiny_config
from torchft import Trainer
from torchft.generation.sampling import Sampling, draw_with_keys, sample
from torchft.kernels import selection
from torchft.kernels.cuda_graph import CudaGraphs
from torchft.kernels.flash_cache import FlashCache
from torchft.kernels.selection import select_kernels

pytestmark = pytest.mark.gpu
FAMILIES = {"llama": {"adapter": {}}, "ungrouped": {"n_kv_heads": 4}, "gemma": GEMMA}


def need_flash():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs compute capability 8.0")


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_the_flash_cache_and_the_graphs_pass_their_checks(family, caplog):
    need_flash()
    kernels = select_kernels(checks_for("cuda", torch.bfloat16, head_dim=64, **family), generates=True).model
    assert (kernels.cache, kernels.graph) == (FlashCache, CudaGraphs)
    assert [record.message for record in caplog.records if record.levelno > logging.INFO] == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_memory_efficient_attention_passes_its_check(dtype):
    checks = checks_for("cuda", dtype, head_dim=64, **GEMMA)
    assert checks.attention(selection.efficient_attention, against_math=True) is None


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_graphs_are_recorded_once_and_again_only_for_weights_that_moved(family):
    """In fp32, so that rounding picks no other token."""
    llama, plain = (random_llama(**family).cuda().eval() for _ in range(2))
    recorded, prompts, old = [], some_prompts(4)[:3], []
    llama.execution.kernels = replace(llama.execution.kernels, graph=counting(CudaGraphs, recorded))
    assert replies(llama, prompts, 9) == replies(plain, prompts, 9)
    for weight in *llama.parameters(), *plain.parameters():
        weight.data.copy_(weight.data.flip(0))
    assert replies(llama, prompts, 9) == replies(plain, prompts, 9) and recorded == [4]
    for weight in *llama.parameters(), *plain.parameters():
        old.append(weight.data)  # so that no new weight gets an old address
        weight.data = weight.data.roll(1, 0)
    assert replies(llama, prompts, 9) == replies(plain, prompts, 9) and recorded == [4, 4]


def test_a_recording_keeps_its_workspace_in_its_own_pool():
    """Any other memory could be given back to the device while a graph still holds its address."""

    def held_outside_pools():
        segments = [each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] == (0, 0)]
        return sum(each["allocated_size"] for each in segments)

    x = torch.ones(64, 64, device="cuda")
    graphs, expected = CudaGraphs(), x @ x
    before = held_outside_pools()
    (replay,), found = graphs.record(lambda _: x @ x)
    assert held_outside_pools() <= before
    replay()
    assert found.equal(expected)


def test_a_cache_that_grows_needs_no_new_graph(monkeypatch):
    """Only a sequence that is over the budget has such a cache on a GPU."""
    small_pages(monkeypatch)
    llama, recorded = random_llama().cuda().eval(), []
    expected = replies(llama, [[1, 2]], 9)
    llama.execution.kernels = replace(llama.execution.kernels, graph=counting(CudaGraphs, recorded))
    assert replies(llama, [[1, 2]], 9, budget=(1, 2048)) == expected and recorded == [1]


def test_the_gpu_draws_the_tokens_that_the_same_keys_draw_on_a_cpu():
    logits = torch.randn(64, 1000, generator=torch.Generator().manual_seed(0))
    draw = partial(draw_with_keys, [2**63 - 1 - 7919**4 * row for row in range(64)])
    assert (
        sample(logits.cuda(), Sampling(temperature=0.8), draw)
        .cpu()
        .equal(sample(logits, Sampling(temperature=0.8), draw))
    )


def test_the_host_waits_once_for_each_token():
    need_flash()
    llama = random_llama(dtype=torch.bfloat16).cuda().eval()
    llama.execution.kernels = replace(llama.execution.kernels, cache=FlashCache, graph=CudaGraphs)
    generate = partial(replies, llama, some_prompts(), 5, temperature=1.0, measured=True)
    generate()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            generate()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) == 5


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [{"adapter.rank": 4}, {}], ids=["lora", "full"])
def test_grpo_samples_from_the_weights_of_each_step(adapter, tiny_model, tmp_path):
    """The trainer's log-probabilities are the sampler's, though each step changes the weights by much."""
    overrides = {
        "train.objective": "grpo",
        "train.global_batch_size": 2,
        "train.steps": 3,
        "optimizer.lr": 0.03,
    }
    overrides |= {"grpo.generations": 2, "grpo.max_tokens": 4, "parallel.compile": False}
    overrides |= {"precision.policy": "fp32"}
    config = tiny_config(tmp_path, tiny_model, overrides=overrides | adapter)
    records, scores = [{"input_ids": prompt} for prompt in some_prompts(6)[:5]], iter(range(99))
    with Trainer(config, train_data=records, rewards=[lambda *_: next(scores)]) as trainer:
        assert trainer.model.execution.kernels.graph is CudaGraphs
        steps = list(trainer.steps())
    assert all(step.grad_norm > 0 and step.extra["log_prob_difference"] < 1e-4 for step in steps)
