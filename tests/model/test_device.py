"""The GPU tests. Where there is no GPU they run on the CPU, without compile, so that they stay in order."""

import pytest
import torch

from tests.support.llamas import assert_near, loss_and_gradients, random_batch, random_llama
from tests.support.runs import assert_same_run, tiny_config, train
from torchft.model.attention import flash_attention, plain_attention
from torchft.model.tuning import choose_attention, compile_blocks, kernel_fault
from torchft.precision import POLICIES

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCHES = [random_batch((150, 3, 70), prefix=140), random_batch((33, 260), seed=1, share=False)]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_flash_attention_passes_its_check(head_dim, dtype):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("flash attention needs Ampere or newer")
    assert kernel_fault(flash_attention, random_llama(head_dim=head_dim).args, DEVICE, dtype) is None


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", [{}, {"adapter": {}, "quantize": True}], ids=["full", "qlora"])
def test_gradients_in_bf16_equal_the_plain_path_in_fp32(options, compiled):
    plain, fast = random_llama(**options), random_llama(dtype=torch.bfloat16, **options)
    for source, weight in zip(plain.parameters(), fast.parameters(), strict=True):
        weight.data = source.data.to(weight.dtype)
    plain.attention = plain_attention
    choose_attention(fast.to(DEVICE), DEVICE, torch.bfloat16)
    if compiled:
        compile_blocks(fast)
    for batch in BATCHES:
        assert_near(loss_and_gradients(fast, batch.to(DEVICE)), loss_and_gradients(plain, batch), 0.08)


@pytest.mark.gpu
def test_a_training_pass_never_waits_for_the_gpu():
    llama = random_llama({"dropout": 0.1}, quantize=True, dtype=torch.bfloat16).to(DEVICE)
    choose_attention(llama, DEVICE, torch.bfloat16)
    batch = BATCHES[0].pin_memory()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = loss_and_gradients(llama, batch.to(DEVICE))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert results["loss"].isfinite()


@pytest.mark.slow
@pytest.mark.parametrize("policy", POLICIES)
def test_each_policy_follows_fp32_and_resumes_exactly(policy, tmp_path):
    def config(name, policy):
        return tiny_config(
            tmp_path / name, overrides={"precision.policy": policy, "train.deterministic": True}
        )

    losses = [metrics.loss for metrics in train(config("whole", policy))]
    assert losses == pytest.approx([metrics.loss for metrics in train(config("fp32", "fp32"))], rel=0.03)
    train(config("resumed", policy), stop_at=2)
    train(config("resumed", policy))
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")
