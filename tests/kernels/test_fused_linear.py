"""The fused linear layers against the modules."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support.llamas import ARGS, assert_near, random_llama
from torchft.kernels import cpu, matmul
from torchft.kernels.fused_linear import Identity, Layer, RMSNorm, SwiGLU, fused_linears
from torchft.model.adapter_call import ADAPTER_ON
from torchft.model.linear import linears

INPUTS = {
    "unchanged": (Identity, lambda x, _: x),
    "normed": (partial(RMSNorm, eps=0.1), lambda x, weight: F.rms_norm(x, weight.shape, weight, 0.1)),
    "gated": (SwiGLU, lambda gate, up: F.silu(gate) * up),
}
MODELS = {
    "full": {"qkv_bias": True},
    "lora": {"adapter": {}, "qkv_bias": True},
    "some adapted": {"adapter": {"targets": ["k_proj"]}},
    "dropout": {"adapter": {"dropout": 0.3}},
    "qlora": {"adapter": {}, "quantize": True},
}


def fused_and_plain(options, kind, rows, dtype=torch.float32, fold_lora=False):
    projections = linears(random_llama(dtype=dtype, **options))[:3]
    first = torch.randn(rows, ARGS.dim, dtype=dtype, requires_grad=True)
    second = {"unchanged": None, "normed": torch.randn(ARGS.dim), "gated": torch.randn(first.shape)}[kind]
    second = second if second is None else second.to(dtype).requires_grad_()
    leaves = [first, second, *(weight for projection in projections for weight in projection.parameters())]
    leaves = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
    fused, plain = INPUTS[kind]
    found = fused_linears(
        [Layer.of(projection, rows, ADAPTER_ON) for projection in projections],
        fold_lora,
        fused,
        first,
        second,
    )
    expected = [projection(plain(first, second)) for projection in projections]
    grads = [torch.randn_like(y) for y in expected]
    return ([*outputs, *torch.autograd.grad(outputs, leaves, grads)] for outputs in (found, expected))


@pytest.mark.parametrize("rows", [7, 200], ids=["adapter apart", "adapter merged"])
@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)
def test_outputs_and_gradients_equal_the_plain_form(options, kind, rows):
    assert_near(*fused_and_plain(options, kind, rows))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("model", ["full", "dropout", "qlora"])
def test_sixteen_bits_agree_to_their_rounding(model, kind, dtype):
    found, expected = fused_and_plain(MODELS[model], kind, 20, dtype)
    assert {tensor.dtype for tensor in found} == {dtype}
    assert_near(found, expected, 2 * torch.finfo(dtype).eps)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("rows", [7, 200])
@pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)
def test_onednn_gives_the_same_products(options, rows, monkeypatch):
    monkeypatch.setattr(cpu, "PREFER_ONEDNN", True)
    monkeypatch.setattr(cpu, "MIN_MULTIPLICATIONS", 1)
    assert_near(*fused_and_plain(options, "normed", rows))


@pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)
def test_adapters_inside_the_large_product_give_the_same(options):
    assert_near(*fused_and_plain(options, "normed", 7, fold_lora=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cpu_without_sixteen_bit_units_rounds_a_product_once(dtype, monkeypatch):
    monkeypatch.setattr(cpu, "has_native_matmul", lambda dtype: False)
    torch.manual_seed(0)
    left, right, onto = (torch.randn(shape).to(dtype) for shape in [(300, 520), (520, 270), (300, 270)])
    exact = left.double() @ right.double()
    expected = [exact, exact + onto]
    assert_near(
        [matmul.matmul(left, right), matmul.matmul(left, right, onto)], expected, torch.finfo(dtype).eps / 3
    )
