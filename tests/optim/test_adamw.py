import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from tests.support.ranks import run_ranks
from torchft.optim import adamw
from torchft.optim.adamw import AdamW, StochasticAdamW, round_stochastically

BF16, FP32 = torch.bfloat16, torch.float32
SETTINGS = {"betas": (0.9, 0.999), "eps": 1e-8}


@pytest.fixture(params=["plain", pytest.param("compiled", marks=pytest.mark.slow)])
def optimizer_for(request):
    def make(weight, *, lr=2e-5, decay=0.0, state_dtype=BF16, seed=0, name="w"):
        groups = [{"params": [weight], "param_names": [name], "weight_decay": decay}]
        facts = {"seed": seed, "fused": request.param == "compiled"}
        return StochasticAdamW(groups, lr=lr, state_dtype=state_dtype, **facts, **SETTINGS)

    return make


def descend(optimizer, weight, gradients):
    for gradient in gradients:
        weight.grad = torch.as_tensor(gradient).expand_as(weight).to(weight.dtype).contiguous()
        optimizer.step()
    return weight.detach().float()


def ones(dtype, size=4096):
    return nn.Parameter(torch.ones(size, dtype=dtype))


@pytest.mark.parametrize("sign", [1, -1])
def test_rounding_picks_a_neighbour_in_proportion(sign):
    rounded = round_stochastically(
        torch.full((100_000,), sign * (1 + 2**-9)), torch.Generator().manual_seed(0)
    )
    assert set(rounded.tolist()) == {sign, sign * (1 + 2**-7)}
    assert (rounded != sign).float().mean() == pytest.approx(0.25, abs=0.005)


def test_rounding_keeps_what_bf16_holds():
    values = torch.tensor([0.0, -0.0, 1.5, -3e38, 1e-39, torch.inf]).bfloat16().repeat(1000)
    assert torch.equal(round_stochastically(values.float(), torch.Generator()), values)


def test_in_fp32_it_is_torchs_adamw(monkeypatch, optimizer_for):
    monkeypatch.setattr(adamw, "PIECE_ELEMENTS", 16)
    start, *gradients = torch.randn(21, 7, 9, generator=torch.Generator().manual_seed(0))
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    torch.testing.assert_close(
        descend(optimizer_for(ours, lr=1e-2, decay=0.1, state_dtype=FP32), ours, gradients),
        descend(torch.optim.AdamW([theirs], lr=1e-2, weight_decay=0.1, **SETTINGS), theirs, gradients),
    )


@pytest.mark.parametrize(("weights", "moments"), [(BF16, BF16), (BF16, FP32), (FP32, BF16)])
def test_updates_below_bf16s_spacing_add_up(weights, moments, optimizer_for):
    weight, plain = ones(weights), ones(BF16)
    optimizer = optimizer_for(weight, state_dtype=moments)
    assert 1 - descend(optimizer, weight, [1.0] * 200).mean() == pytest.approx(200 * 2e-5, rel=0.05)
    assert optimizer.state[weight]["exp_avg"].dtype == optimizer.state[weight]["exp_avg_sq"].dtype == moments
    assert descend(torch.optim.AdamW([plain], lr=2e-5, weight_decay=0), plain, [1.0] * 200).eq(1).all()


def test_the_second_moment_decays(optimizer_for):
    optimizer = optimizer_for(weight := ones(BF16))
    descend(optimizer, weight, [1.0] + [0.0] * 200)
    assert optimizer.state[weight]["exp_avg_sq"].float().mean() == pytest.approx(1e-3 * 0.999**200, rel=0.01)


@pytest.mark.parametrize("change", [{"seed": 1}, {"name": "other"}])
def test_the_noise_depends_on_the_facts_alone(change, optimizer_for):
    def result(**facts):
        return descend(optimizer_for(weight := ones(BF16), lr=1e-3, **facts), weight, [1.0] * 2)

    global_state = torch.get_rng_state()
    assert torch.equal(result(), result())
    assert not torch.equal(result(), result(**change))
    assert torch.equal(torch.get_rng_state(), global_state)


def test_an_empty_shard_gets_state(optimizer_for):
    optimizer = optimizer_for(weight := nn.Parameter(torch.ones(0, 8, dtype=BF16)))
    descend(optimizer, weight, [1.0])
    assert optimizer.state[weight]["exp_avg"].shape == (0, 8)


def test_shards_get_other_noise_and_replicas_the_same():
    def step():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        weight = nn.Parameter(DTensor.from_local(torch.ones(256, dtype=BF16), mesh, [Replicate(), Shard(0)]))
        weight.grad = torch.ones_like(weight)
        groups = [{"params": [weight], "param_names": ["w"]}]
        StochasticAdamW(groups, lr=1e-3, state_dtype=BF16, seed=0, **SETTINGS).step()
        return weight.to_local().tolist()

    first, second, first_again, second_again = run_ranks(4, step)
    assert first == first_again != second == second_again


def test_adamw_scales_and_skips_by_tensors():
    def after(steps):
        torch.manual_seed(0)
        weight = torch.nn.Parameter(torch.randn(5, 7))
        optimizer = AdamW([weight], lr=0.1, betas=(0.9, 0.999), eps=0.1)
        for gradient, options in steps:
            weight.grad = torch.full_like(weight, gradient)
            optimizer.step(**{name: torch.tensor(value) for name, value in options.items()})
        return [weight, *optimizer.state[weight].values()]

    found = after([(8.0, {"gradient_factor": 0.25, "skip": False}), (torch.nan, {"skip": True}), (3.0, {})])
    torch.testing.assert_close(found, after([(2.0, {}), (3.0, {})]), rtol=0, atol=0)
