"""Adapters, 4-bit weights, starting values and the count of arithmetic."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.llamas import ARGS, EXPERTS, assert_near, loss_sum, random_batch, random_llama
from torchft.config import AdapterConfig
from torchft.model import quantization
from torchft.model.adapter import add_adapter
from torchft.model.adapter_call import AdapterCall
from torchft.model.build import initial_value
from torchft.model.linear import layer_formats, linears, use_formats
from torchft.model.quantization import NF4
from torchft.model.transformer import Llama


def on_meta(adapter=None, **changes):
    with torch.device("meta"):
        llama = Llama(replace(ARGS, **changes))
    if adapter is not None:
        add_adapter(llama, AdapterConfig(**adapter))
    return llama


def test_tied_weights_stay_tied_when_they_are_allocated():
    llama = on_meta(tie_embeddings=True).to_empty(device="cpu")
    assert llama.lm_head.weight is llama.model.embed_tokens.weight and llama.lm_head.weight.is_cpu
    assert not list(llama.buffers())


@pytest.mark.parametrize(
    "also_train, tied, expected",
    [
        ([], False, set()),
        (["lm_head"], False, {"lm_head"}),
        (["lm_head"], True, {"embed_tokens"}),
        (["norm"], False, {"norm", "input_layernorm", "post_attention_layernorm", "q_norm", "k_norm"}),
    ],
)
def test_only_the_adapter_and_what_it_names_train(also_train, tied, expected):
    llama = on_meta({"targets": ["v_proj"], "also_train": also_train}, tie_embeddings=tied, qk_norm=True)
    trained = [name.split(".")[-2:] for name, weight in llama.named_parameters() if weight.requires_grad]
    assert {module for module, kind in trained if kind == "weight"} == expected
    assert {(module, kind) for module, kind in trained if kind != "weight"} == {
        ("v_proj", "lora_A"),
        ("v_proj", "lora_B"),
    }


def test_starting_values_follow_the_seed_and_the_name():
    def value(name, seed=0):
        return initial_value(f"model.layers.0.{name}", (256, 64), ARGS, seed)

    weight = value("mlp.up_proj.weight")
    assert weight.std() == pytest.approx(ARGS.init_std, rel=0.03)
    assert weight.equal(value("mlp.up_proj.weight"))
    assert not weight.equal(value("mlp.up_proj.weight", seed=1)) and not weight.equal(
        value("mlp.gate_proj.weight")
    )
    assert 0.12 < value("mlp.up_proj.lora_A").abs().max() <= 1 / 8
    assert not value("mlp.up_proj.lora_B").any() and not value("self_attn.q_proj.bias").any()
    assert initial_value("model.layers.0.input_layernorm.weight", (64,), ARGS, 0).eq(1).all()


def test_the_levels_are_the_papers_normal_quantiles():
    edge = 1 - (1 / 32 + 1 / 30) / 2
    quantiles = torch.special.ndtri(
        torch.cat([torch.linspace(1 - edge, 0.5, 8), torch.linspace(0.5, edge, 9)[1:]])
    )
    assert list(NF4.LEVELS) == pytest.approx((quantiles / quantiles.max()).tolist(), abs=1e-5)


@pytest.mark.parametrize("width", [64, 576, 100])
def test_each_weight_becomes_the_nearest_level_of_its_block(width, monkeypatch):
    monkeypatch.setitem(quantization._WEIGHTS_AT_A_TIME, "cpu", 200)
    torch.manual_seed(0)
    rows = torch.randn(6, width) * torch.tensor([1, 0, 1e-12, 1e12, 0.02, 3])[:, None]
    nf4 = NF4()
    packed = nf4.pack(rows)
    assert packed.shape == nf4.storage(6, width)
    expected = []
    for block in rows.split(64, dim=1):
        choices = block.abs().amax(1, keepdim=True) * torch.tensor(NF4.LEVELS)
        expected.append(choices.gather(1, (block[:, :, None] - choices[:, None]).abs().argmin(2)))
    assert nf4.unpack(packed, width, torch.float32).equal(torch.cat(expected, 1))
    assert nf4.unpack(packed[3:5], width, torch.float32).equal(torch.cat(expected, 1)[3:5])


@pytest.mark.parametrize("dim, ffn_dim", [(64, 128), (576, 1536), (896, 4864), (4096, 11008), (3584, 18944)])
def test_projections_take_four_and_a_half_bits_a_weight(dim, ffn_dim):
    llama = on_meta({}, dim=dim, ffn_dim=ffn_dim)
    use_formats(llama, layer_formats(llama, "nf4"))
    for projection in linears(llama.blocks[1]):
        assert isinstance(projection.format, NF4) and not projection.weight.requires_grad
        assert 8 * projection.weight.nbytes == 4.5 * projection.in_features * projection.out_features


class Products(TorchDispatchMode):
    flops = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.flops += 2 * args[-2].numel() * args[-1].shape[1]
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    "adapter", [None, {}, {"targets": ["up_proj"]}, {"also_train": ["norm", "lm_head"]}], ids=str
)
def test_flops_are_those_of_the_products_that_run(adapter):
    """Attention's are inside its kernel."""
    llama, batch = random_llama(adapter, n_layers=3), random_batch()

    with Products() as counter:
        llama(batch, loss_sum).backward()
    passes = 3 * 3 - 2 * (adapter == {"targets": ["up_proj"]})
    assert llama.flops(batch) == counter.flops + passes * 4 * batch.paths.pairs() * ARGS.dim


def test_flops_count_a_tokens_own_experts_and_the_window():
    llama, batch = (
        random_llama(**EXPERTS, dense_layers=(1,), sliding_window=4, sliding_layers=(0,)),
        random_batch(),
    )
    with Products() as counter:
        llama(batch, loss_sum).backward()
    assert (
        llama.flops(batch) == counter.flops + 3 * 4 * (batch.paths.pairs(4) + batch.paths.pairs()) * ARGS.dim
    )


def test_dropout_depends_on_the_seed_and_the_projection_alone():
    q, k, *_ = linears(random_llama({"dropout": 0.25}))
    mask = q.dropout_mask(500, AdapterCall(seed=1))
    assert mask.float().mean() == pytest.approx(0.75, abs=0.01)
    assert mask.equal(q.dropout_mask(500, AdapterCall(seed=1)))
    assert not mask.equal(q.dropout_mask(500, AdapterCall(seed=2)))
    assert not mask.equal(k.dropout_mask(500, AdapterCall(seed=1)))
    assert q.eval().dropout_mask(500, AdapterCall(seed=1)) is None


def test_dropout_keeps_the_expected_output():
    q = random_llama({"dropout": 0.5}).blocks[0].self_attn.q_proj
    x = torch.randn(1, ARGS.dim).expand(20_000, -1)
    assert_near([q(x).mean(0)], [q.eval()(x[0])], 0.02)
