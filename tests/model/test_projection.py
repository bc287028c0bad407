"""The fused projection against the plain one, and what it keeps."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support.llamas import ARGS, assert_near, random_llama
from torchft.model import products
from torchft.model.inputs import Gated, Normed, Unchanged
from torchft.model.projection import project

INPUTS = {
    "unchanged": (Unchanged, lambda x, _: x),
    "normed": (partial(Normed, eps=0.1), lambda x, weight: F.rms_norm(x, weight.shape, weight, 0.1)),
    "gated": (Gated, lambda gate, up: F.silu(gate) * up),
}
MODELS = {
    "full": {"qkv_bias": True},
    "lora": {"adapter": {}, "qkv_bias": True},
    "some adapted": {"adapter": {"targets": ["k_proj"]}},
    "dropout": {"adapter": {"dropout": 0.3}},
    "qlora": {"adapter": {}, "quantize": True},
}


def fused_and_plain(options, kind, rows, dtype=torch.float32):
    projections = random_llama(dtype=dtype, **options).blocks[0].early_projections
    first = torch.randn(rows, ARGS.dim, dtype=dtype, requires_grad=True)
    second = {"unchanged": None, "normed": torch.randn(ARGS.dim), "gated": torch.randn(first.shape)}[kind]
    second = second if second is None else second.to(dtype).requires_grad_()
    masks = [projection.dropout_mask(rows, seed=0) for projection in projections]
    leaves = [first, second, *(weight for projection in projections for weight in projection.parameters())]
    leaves = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
    fused, plain = INPUTS[kind]
    found = project(projections, masks, fused, first, second)
    expected = [
        projection(plain(first, second), mask) for projection, mask in zip(projections, masks, strict=True)
    ]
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
    monkeypatch.setattr(products, "_PREFER_ONEDNN", True)
    monkeypatch.setattr(products, "_SMALLEST", 1)
    assert_near(*fused_and_plain(options, "normed", rows))


def test_dropout_depends_on_the_seed_and_the_projection_alone():
    q, k, _ = random_llama({"dropout": 0.25}).blocks[0].early_projections
    mask = q.dropout_mask(500, seed=1)
    assert mask.float().mean() == pytest.approx(0.75, abs=0.01)
    assert mask.equal(q.dropout_mask(500, seed=1))
    assert not mask.equal(q.dropout_mask(500, seed=2))
    assert not mask.equal(k.dropout_mask(500, seed=1))
    assert q.eval().dropout_mask(500, seed=1) is None


def test_dropout_keeps_the_expected_output():
    q = random_llama({"dropout": 0.5}).blocks[0].self_attn.q_proj
    x = torch.randn(1, ARGS.dim).expand(20_000, -1)
    assert_near([q(x, q.dropout_mask(len(x), seed=0)).mean(0)], [q(x[0])], 0.02)
