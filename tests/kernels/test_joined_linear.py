"""Frozen layers that are kept as one matrix, against the plain modules."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.llamas import (
    EXPERTS,
    FUSED,
    GEMMA,
    PHI,
    PLAIN,
    assert_near,
    kept_bytes,
    loss_and_gradients,
    random_batch,
    random_llama,
    replies,
    set_recompute,
)
from tests.support.runs import logged, tiny_config, train
from torchft.kernels import compile
from torchft.kernels.fused_block import FusedBlock
from torchft.kernels.fused_linear import Identity
from torchft.kernels.joined_linear import can_join, join, joined_linears
from torchft.memory.job import Job
from torchft.model.adapter_call import ADAPTER_ON, AdapterCall
from torchft.model.linear import linears

JOINED = replace(FUSED, block=FusedBlock(join_weights=True))
FLOAT8 = {"adapter": {}, "dtype": torch.bfloat16, "float8": True}
MODELS = {
    "lora": {"adapter": {"rank": 5}, "qkv_bias": True, "mlp_bias": True, "output_bias": True},
    "some adapted": {"adapter": {"targets": ["q_proj", "v_proj", "up_proj"]}},
    "narrow heads": {"adapter": {"targets": ["k_proj", "v_proj", "o_proj"]}, "head_dim": 4},
    "trained norms": {"adapter": {"also_train": ["norm"]}},
    "gemma": GEMMA | {"adapter": {}},
    "phi": PHI | {"adapter": {}},
    "experts": EXPERTS | {"adapter": {}},
    # These cannot be joined.
    "dropout": {"adapter": {"dropout": 0.2}},
    "dora": {"adapter": {"dora": True}},
    "qlora": {"adapter": {}, "quantize": True},
    "full": {},
}


def side_by_side(layers, x, adapter=ADAPTER_ON):
    return torch.cat(joined_linears(join(layers, adapter), Identity, x), 1)


@pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)
def test_the_loss_and_gradients_follow_weights_that_change(options):
    joined, plain = (random_llama(kernels=kernels, **options) for kernels in (JOINED, PLAIN))
    for seed in range(3):
        batch = random_batch(seed=seed)
        assert_near(loss_and_gradients(joined, batch), loss_and_gradients(plain, batch), 1e-4)
        for llama in joined, plain:
            for name, weight in llama.named_parameters():
                if weight.requires_grad:
                    weight.data.mul_(0.8)
                elif "k_proj.weight" in name and "quantize" not in options:
                    weight.data = weight.data.flip(0)


def test_recomputing_in_tiles_and_generating_and_the_base_alone_are_as_without():
    joined, plain = (random_llama({}, kernels=kernels) for kernels in (JOINED, PLAIN))
    batch = random_batch()
    with torch.inference_mode():  # training must still be able to use what this pass joins
        joined.logits([1, 2, 3])
    for how in {}, {"tile_tokens": 7, "keep_attention": True}:
        set_recompute(joined, "full", **how)
        assert_near(loss_and_gradients(joined, batch), loss_and_gradients(plain, batch), 1e-4)
    assert replies(joined, [[1, 2, 3], [4]], 5) == replies(plain, [[1, 2, 3], [4]], 5)
    assert_near([joined(batch, adapter=False)], [plain(batch, adapter=False)])


def test_turning_the_adapter_off_does_not_change_which_layers_are_joined():
    llama = random_llama({"rank_pattern": {"k_proj": 2}}, kernels=JOINED)
    attention = llama.blocks[0].self_attn
    llama.logits([1, 2, 3])
    addresses = [weight.data_ptr() for weight in llama.parameters()]
    llama(random_batch(), adapter=False)
    assert can_join([attention.o_proj])
    assert addresses == [weight.data_ptr() for weight in llama.parameters()]


@pytest.mark.slow
def test_a_run_joins_its_weights_where_fsdp_holds_the_adapter(tiny_model, tmp_path, monkeypatch):
    overrides = {"adapter.also_train": ["embed_tokens"], "optimizer.lr": 0.01, "train.steps": 2}
    train(tiny_config(tmp_path / "apart", tiny_model, overrides))
    monkeypatch.setattr(Job, "joins_weights", True)
    train(tiny_config(tmp_path / "joined", tiny_model, overrides))
    assert logged(tmp_path / "joined") == pytest.approx(logged(tmp_path / "apart"), abs=1e-4)


def test_two_forward_passes_may_share_a_backward():
    def gradients(llama):
        (llama(random_batch()).sum() + llama(random_batch(seed=1)).sum()).backward()
        return [weight.grad for weight in llama.parameters() if weight.requires_grad]

    assert_near(*(gradients(random_llama({}, kernels=kernels)) for kernels in (JOINED, PLAIN)), 1e-4)


@pytest.mark.parametrize("options", [{"adapter": {}}, FLOAT8], ids=["fp32", "float8"])
def test_after_the_first_pass_only_the_large_matmuls_touch_a_frozen_weight(options):
    class Large(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            sizes = [x.numel() for x in tree_leaves(args) if torch.is_tensor(x)]
            if not operator.is_view and max(sizes, default=0) >= 512 * 512:
                seen[operator.overloadpacket.__name__] += 1
            return operator(*args, **kwargs or {})

    llama = random_llama(kernels=JOINED, dim=512, ffn_dim=512, head_dim=128, **options)
    seen, batch = Counter(), random_batch((3,), prefix=2)
    loss_and_gradients(llama, batch)
    with Large():
        loss_and_gradients(llama, batch)
    assert seen == {"_scaled_mm" if "float8" in options else "mm": 2 * 4 * 2}  # blocks, inputs, directions


def test_joining_keeps_no_second_copy_of_the_weights():
    llama = random_llama({}, kernels=JOINED)
    before = {name: weight.clone() for name, weight in llama.named_parameters()}
    JOINED.block.prepare(llama.blocks)
    assert all(weight.equal(before[name]) for name, weight in llama.named_parameters())
    qkv = linears(llama.blocks[0])[:3]
    matrix = join(qkv, ADAPTER_ON).forward.values
    assert {layer.weight.untyped_storage().data_ptr() for layer in qkv} == {matrix.data_ptr()}


def test_no_more_is_kept_for_backward():
    batch = random_batch()
    assert kept_bytes(random_llama({}, kernels=JOINED), batch) <= kept_bytes(random_llama({}), batch)


@pytest.mark.parametrize("group", [slice(0, 3), slice(4, 6), slice(6, 7)], ids=["qkv", "gate and up", "down"])
@pytest.mark.parametrize("frozen", ["random", "a dead row and column", "zeros"])
@pytest.mark.parametrize("size", [0, 1e-4, 1, 100])
def test_in_float8_an_adapter_of_any_size_is_as_exact_as_the_base(size, frozen, group):
    layers = linears(random_llama(**FLOAT8))[group]
    exact = linears(random_llama({}, dtype=torch.bfloat16).double())[group]
    for layer in *layers, *exact:
        layer.lora_B.data.mul_(size)
        if frozen == "zeros":
            layer.weight.data.zero_()
        elif frozen != "random":
            layer.weight.data[0], layer.weight.data[:, 0] = 0, 0
    x = (torch.randn(40, layers[0].in_features) * torch.logspace(-3, 3, 40)[:, None]).bfloat16()

    def results(layers, x, function):
        y = function(x.requires_grad_())
        grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y.dtype)
        adapters = [weight for layer in layers for weight in (layer.lora_A, layer.lora_B)]
        grad_x, *others = torch.autograd.grad(y, [x, *adapters], grad)
        return [*y, grad_x, *others]  # each token apart, since they differ so in size

    found = results(layers, x.clone(), lambda x: side_by_side(layers, x))
    expected = results(exact, x.double(), lambda x: torch.cat([layer(x) for layer in exact], 1))
    assert_near(found, expected, 0.2)
    assert_near([torch.cat(found[:40])], [torch.cat(expected[:40])], 0.08)


def test_float8_rounds_the_frozen_weights_again_when_they_are_loaded_again():
    layers = linears(random_llama(**FLOAT8))[:3]
    x = torch.randn(5, 64).bfloat16()
    off = AdapterCall(on=False)
    with torch.no_grad():
        before = side_by_side(layers, x, off)
        for layer in layers:
            layer.weight.mul_(2)
        assert side_by_side(layers, x, off).equal(2 * before)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lora", "some adapted", "narrow heads"])
def test_compiled_it_is_the_same_in_one_graph_for_each_half(name, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(compile, "BACKEND", counter := CompileCounterWithBackend("aot_eager"))
    compiled = replace(FUSED, block=FusedBlock(compiled=True, join_weights=True))
    joined, plain = (random_llama(kernels=kernels, **MODELS[name]) for kernels in (compiled, PLAIN))
    for batch in random_batch(seed=1), random_batch((40, 3), seed=2):
        assert_near(loss_and_gradients(joined, batch), loss_and_gradients(plain, batch), 1e-4)
    assert counter.frame_count == 2
    with torch.no_grad():
        assert_near([joined(batch)], [plain(batch)], 1e-4)
