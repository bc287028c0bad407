from dataclasses import replace

import pytest
import torch
from torch import nn

from tests.support.runs import tiny_config
from torchft import ConfigError
from torchft.model.args import ModelArgs
from torchft.model.custom import CustomModel
from torchft.model.recipe import ModelRecipe
from torchft.optim import orthogonalize
from torchft.optim.muon import Muon, find_matrices
from torchft.optim.registry import make_optimizer, parameter_groups
from torchft.precision import POLICIES

BF16, FP32 = torch.bfloat16, torch.float32
ARGS = ModelArgs(50, 16, 24, 1, 4, 2, 4)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def ours(weight, heights, dtype, lr=1e-2, decay=0.1):
    groups = [{"params": [weight], "param_names": ["w"], "weight_decay": decay}]
    adamw = {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8, "state_dtype": weight.dtype, "seed": 0}
    return Muon(groups, matrices={weight: heights}, dtype=dtype, **adamw)


def torchs(weight, lr=1e-2, decay=0.1):
    return torch.optim.Muon([weight], lr=lr, weight_decay=decay, adjust_lr_fn="match_rms_adamw")


def change(make, gradients, *args, start=1.0, dtype=FP32, **options):
    weight = nn.Parameter(torch.full(gradients[0].shape, start, dtype=dtype))
    optimizer = make(weight, *args, **options)
    for gradient in gradients:
        weight.grad = gradient.to(dtype, copy=True)
        optimizer.step()
    return weight.detach().float() - start


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(("dtype", "tolerance"), [(BF16, 1e-5), (FP32, 0.03)])
@pytest.mark.parametrize(
    ("shape", "heights"),
    [((24, 24), [24]), ((40, 4), [40]), ((4, 40), [4]), ((32, 16), [16, 8, 8]), ((3, 20, 8), [20] * 3)],
    ids=str,
)
def test_each_matrix_gets_torchs_update(shape, heights, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(orthogonalize, "ROUND_ELEMENTS", 320)
    gradients = randn(4, *shape)
    expected = [change(torchs, each) for each in gradients.flatten(1, -2).split(heights, 1)]
    assert error(change(ours, gradients, heights, dtype).flatten(0, -2), torch.cat(expected)) < tolerance


def test_a_zero_gradient_moves_nothing():
    assert not change(ours, torch.zeros(2, 4, 8), [4], FP32, decay=0.0).any()


def test_bf16_weights_keep_updates_below_their_spacing():
    gradients, small = randn(64, 64).expand(20, -1, -1), {"lr": 1e-3, "decay": 0.0}
    found, expected = (
        change(ours, gradients, [64], BF16, dtype=BF16, **small),
        change(torchs, gradients, **small),
    )
    assert float((found * expected).sum() / expected.square().sum()) == pytest.approx(1, abs=0.06)
    assert not change(torchs, gradients, dtype=BF16, **small).any()


def test_embeddings_the_head_and_norms_get_torchs_adamw(tmp_path):
    config, policy = tiny_config(tmp_path, None, {"optimizer.name": "muon"}), POLICIES["bf16-mixed"]
    model = ModelRecipe.trained(config, replace(ARGS, qkv_bias=True)).build(policy).to_empty(device="cpu")
    weights = dict(model.named_parameters())
    optimizer = make_optimizer(parameter_groups(weights, config.optimizer), model, config.optimizer, policy)
    for weight in weights.values():
        nn.init.ones_(weight)
    for step in range(2):
        for weight in weights.values():
            weight.grad = randn(2, *weight.shape)[step]
        optimizer.step()
    for name, weight in weights.items():
        if name.endswith("proj.weight"):
            expected = change(torchs, randn(2, *weight.shape), lr=3e-3, decay=0.0)
        else:
            expected = change(lambda x: torch.optim.Adam([x], lr=3e-3), randn(2, *weight.shape))
        assert error(weight.detach() - 1, expected) < 1e-4, name


def heights_by_name(model):
    found = find_matrices(model)
    return {name: found[weight] for name, weight in model.named_parameters() if weight in found}


@pytest.mark.parametrize(
    ("changes", "settings", "expected"),
    [
        (
            {"fused_projections": True},
            {},
            {"qkv_proj.weight": [16, 8, 8], "o_proj.weight": [16]}
            | {"gate_up_proj.weight": [24, 24], "down_proj.weight": [16]},
        ),
        (
            {"n_experts": 3, "experts_per_token": 2, "expert_ffn_dim": 8},
            {},
            {"q_proj.weight": [16], "k_proj.weight": [8], "v_proj.weight": [8], "o_proj.weight": [16]}
            | {"gate.weight": [3], "gate_up_proj.weight": [8] * 6, "down_proj.weight": [16] * 3},
        ),
        (
            {"n_experts": 3, "experts_per_token": 2, "expert_ffn_dim": 8},
            {"adapter": {"rank": 2, "targets": ["experts.down_proj"]}},
            {"down_proj.lora_A": [2] * 3, "down_proj.lora_B": [16] * 3},
        ),
    ],
)
def test_stacked_weights_are_taken_apart(tmp_path, changes, settings, expected):
    model = ModelRecipe.trained(tiny_config(tmp_path, None, settings), replace(ARGS, **changes)).build(
        POLICIES["fp32"]
    )
    found = {".".join(name.split(".")[-2:]): heights for name, heights in heights_by_name(model).items()}
    assert found == expected


def test_the_matrices_of_a_users_model():
    block = nn.ModuleDict({"linear": nn.Linear(4, 6), "gate": nn.Linear(4, 1), "norm": nn.LayerNorm((2, 4))})
    block.update({"table": nn.Embedding(9, 4), "convolution": nn.Conv1d(4, 4, 3)})
    block.experts = nn.Parameter(torch.ones(3, 5, 4))
    module = nn.Module()
    module.blocks, module.head = nn.ModuleList([block]), nn.Linear(4, 9)
    expected = {"module.blocks.0.linear.weight": [6], "module.blocks.0.experts": [5] * 3}
    assert heights_by_name(CustomModel(module)) == expected
    block.requires_grad_(False)
    with pytest.raises(ConfigError, match="found no matrix"):
        find_matrices(CustomModel(module))
