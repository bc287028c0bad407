"""The experts' kernels against the plain module, which is held to transformers in tests/train."""

from dataclasses import replace

import pytest
import torch

from tests.support.llamas import (
    EXPERTS,
    FUSED,
    PLAIN,
    assert_near,
    checks_for,
    kept_bytes,
    loss_and_gradients,
    loss_sum,
    random_batch,
    random_llama,
)
from torchft.errors import ConfigError
from torchft.kernels.attention import flash_attention
from torchft.kernels.fused_block import FusedBlock
from torchft.kernels.fused_experts import FusedExperts, GroupedMM, LoopedMM
from torchft.kernels.selection import select_kernels
from torchft.model.build import check_policy
from torchft.precision import DtypePolicy

GROUPED = replace(FUSED, block=FusedBlock(groups=GroupedMM))
METHODS = {
    "full": {},
    "attention": {"adapter": {"targets": ["v_proj"]}},
    "qlora": {"adapter": {"targets": [".*"], "rank": 3}, "quantize": True},
}


@pytest.mark.parametrize("kernels", [FUSED, GROUPED], ids=["looped", "grouped"])
@pytest.mark.parametrize("options", METHODS.values(), ids=METHODS)
def test_kernels_equal_the_modules_also_where_experts_get_no_token(options, kernels):
    fast, plain = (random_llama(kernels=k, **EXPERTS | options | {"n_experts": 24}) for k in (kernels, PLAIN))
    batch = random_batch((2, 3), prefix=4)
    assert_near(loss_and_gradients(fast, batch), loss_and_gradients(plain, batch))
    assert len(fast.blocks[0].mlp.routes[0].unique()) < 24


@pytest.mark.parametrize("options", METHODS.values(), ids=METHODS)
def test_grouped_experts_read_no_value_in_a_training_pass(options):
    """The meta device has none. It also checks the shapes and strides that CUDA's grouped matmul needs."""
    llama = random_llama(dtype=torch.bfloat16, **EXPERTS | options).to("meta")
    llama.kernels = replace(GROUPED, attention=flash_attention)
    llama(random_batch().to("meta"), loss_sum).backward()
    assert all(weight.grad.shape == weight.shape for weight in llama.parameters() if weight.requires_grad)


def test_no_unpacked_expert_is_kept():
    llama = random_llama(**EXPERTS | METHODS["qlora"] | {"n_experts": 64, "adapter": {"targets": ["v_proj"]}})
    assert kept_bytes(llama, random_batch()) < 64 * 24 * 64 * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_start_up_check_passes_right_kernels_and_catches_stale_gradients(dtype):
    class Stale(LoopedMM):
        """It leaves an idle expert's gradient as it found the memory."""

        def outer(self, left, right):
            gradients = super().outer(left, right)
            return gradients.where(gradients != 0, 1.0)

    checks = checks_for(dtype=dtype, **EXPERTS, dense_layers=(0,))
    names = select_kernels(checks).names
    assert (names["experts"], names["blocks"]) == ("looped", "fused")
    assert checks.experts(FusedExperts(GroupedMM)) is None
    assert "the gradient of" in checks.experts(FusedExperts(Stale))


def test_float8_is_refused():
    cpu = torch.device("cpu")
    with pytest.raises(ConfigError, match=r"fp8-mixed.*without experts"):
        check_policy(DtypePolicy.named("fp8-mixed", cpu), random_llama(**EXPERTS).args, cpu)
