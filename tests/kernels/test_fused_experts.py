"""The experts' kernels against the plain module, which is held to transformers in tests/train."""

from dataclasses import replace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.llamas import (
    EXPERTS,
    FUSED,
    GPT_OSS,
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
from torchft.kernels.fused_experts import BatchedMM, FusedExperts, GroupedMM, LoopedMM, batch_shape
from torchft.kernels.selection import select_kernels
from torchft.model.moe import ExpertLoad, Experts
from torchft.model.policy import refuse_unfit_policy
from torchft.model.quantization import NF4
from torchft.precision import DtypePolicy, DtypeSupport

GROUPED = replace(FUSED, block=FusedBlock(groups=GroupedMM))
BATCHED = replace(FUSED, block=FusedBlock(groups=BatchedMM))
METHODS = {
    "full": {},
    "attention": {"adapter": {"targets": ["v_proj"]}},
    "qlora": {"adapter": {"targets": [".*"], "rank": 3}, "quantize": True},
    "gpt-oss": GPT_OSS,
}


@pytest.mark.parametrize("kernels", [FUSED, GROUPED, BATCHED], ids=["looped", "grouped", "batched"])
@pytest.mark.parametrize("options", METHODS.values(), ids=METHODS)
def test_kernels_equal_the_modules_also_where_experts_get_no_token(options, kernels):
    fast, plain = (random_llama(kernels=k, **EXPERTS | options | {"n_experts": 24}) for k in (kernels, PLAIN))
    batch = random_batch((2, 3), prefix=4)
    assert_near(loss_and_gradients(fast, batch), loss_and_gradients(plain, batch))
    load = ExpertLoad()
    fast(batch, expert_load=load)
    assert 0 < load.tokens[0].count_nonzero() < 24


def test_decoding_unpacks_only_the_chosen_experts(monkeypatch):
    experts = random_llama({}, quantize=True, **GPT_OSS).blocks[0].mlp.experts
    x, chosen, weights = torch.randn(1, 64), torch.tensor([[3, 1]]), torch.tensor([[0.7, 0.3]])
    expected, rows, unpack = experts(x, chosen, weights), [], NF4.unpack
    monkeypatch.setattr(NF4, "unpack", lambda *args: rows.append(len(args[1])) or unpack(*args))
    assert_near([FusedExperts()(experts, x, chosen, weights)], [expected])
    assert rows == [2 * 2 * 24, 2 * 64]  # of two experts' gate and up, and of their down


@pytest.mark.parametrize("options", METHODS.values(), ids=METHODS)
def test_grouped_experts_read_no_value_in_a_training_pass(options):
    """The meta device has none. It also checks the shapes and strides that CUDA's grouped matmul needs."""
    llama = random_llama(dtype=torch.bfloat16, **EXPERTS | options).to("meta")
    llama.execution.kernels = replace(GROUPED, attention=flash_attention)
    llama(random_batch().to("meta"), loss_sum).backward()
    assert all(weight.grad.shape == weight.shape for weight in llama.parameters() if weight.requires_grad)


@pytest.mark.parametrize("options", METHODS.values(), ids=METHODS)
@pytest.mark.parametrize(("tokens", "skew"), [(2, 0), (200, 0), (200, 2), (200, 100)])
def test_batched_experts_equal_the_module_however_skewed_the_routing(options, tokens, skew):
    experts = random_llama(**EXPERTS | options | {"n_experts": 25}).blocks[0].mlp.experts
    torch.manual_seed(0)
    x, grad = torch.randn(2, tokens, experts.args.dim)
    weights, chosen = (torch.randn(tokens, 25) + skew * torch.randn(25)).topk(2)
    leaves = [x.requires_grad_(), weights.requires_grad_()]
    leaves += [weight for weight in experts.parameters() if weight.requires_grad]

    def results(kernel):
        y = kernel(experts, x, chosen, weights)
        return y, *torch.autograd.grad(y, leaves, grad)

    for found, expected in zip(results(FusedExperts(BatchedMM)), results(Experts.forward), strict=True):
        assert (found - expected).norm() < 1e-5 * expected.norm()


class BatchedCalls(TorchDispatchMode):
    """Records the tiles and the height of each batched matmul."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket is not torch.ops.aten.mm
        if operator.overloadpacket is torch.ops.aten.bmm:
            self.shapes.append(args[0].shape[:2])
        return operator(*args, **kwargs or {})


@given(st.lists(st.integers(0, 3) | st.integers(0, 3000), min_size=1, max_size=128))
@example([0] * 127 + [16384])
@example([193] * 84 + [0] * 44)
def test_any_routing_takes_at_most_six_batched_matmuls_with_bounded_padding(counts):
    rows, experts = sum(counts), len(counts)
    ends = torch.tensor(counts).cumsum(0)
    x, other = torch.randn(2, rows, 3, dtype=torch.float64)
    matrices = torch.randn(experts, 3, 2, dtype=torch.float64)
    with BatchedCalls() as calls:
        found = BatchedMM(ends).matmul(x, matrices)
    torch.testing.assert_close(found, LoopedMM(ends).matmul(x, matrices))
    torch.testing.assert_close(BatchedMM(ends).outer(x, other), LoopedMM(ends).outer(x, other))
    most, height = batch_shape(rows, experts)
    assert len(calls.shapes) <= 6
    assert all(shape[0] <= most and shape[1] == height for shape in calls.shapes)
    assert sum(shape.numel() for shape in calls.shapes) <= 2 * rows + 65 * experts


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
    assert checks.experts(FusedExperts(BatchedMM)) is None
    assert "the gradient of" in checks.experts(FusedExperts(Stale))


def test_float8_is_refused():
    cpu = torch.device("cpu")
    policy = DtypePolicy.named("fp8-mixed", cpu)
    with pytest.raises(ConfigError, match=r"fp8-mixed.*without experts"):
        refuse_unfit_policy(policy, random_llama(**EXPERTS).args, DtypeSupport.of(cpu))
