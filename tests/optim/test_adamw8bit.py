import pytest
import torch
from torch import nn

from torchft.optim import adamw8bit
from torchft.optim.adamw8bit import AdamW8bit

SETTINGS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}


def ours(weight, decay=0.0):
    groups = [{"params": [weight], "param_names": ["w"], "weight_decay": decay}]
    return AdamW8bit(groups, state_dtype=torch.float32, seed=0, **SETTINGS)


def torchs(weight, decay=0.0):
    return torch.optim.AdamW([weight], weight_decay=decay, **SETTINGS)


def changes(make, gradients, dtype=torch.float32, **options):
    """How far each step moves a weight that starts at 1."""
    optimizer = make(weight := nn.Parameter(torch.ones(gradients[0].shape, dtype=dtype)), **options)
    path = [weight.detach().double()]
    for gradient in gradients:
        weight.grad = gradient.to(dtype)
        optimizer.step()
        path.append(weight.detach().double())
    return torch.stack(path).diff(dim=0)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("shape", [(5, 128), (5, 100), (90, 4), (40, 1), (3, 4, 70), (50,)], ids=str)
def test_it_follows_torchs_adamw(shape):
    gradients = (randn(30, *shape) + 0.3) * randn(*shape).exp()  # sizes that differ a hundredfold
    found, expected = changes(ours, gradients, decay=0.1), changes(torchs, gradients, decay=0.1)
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=2e-7)
    assert (found - expected).norm() < 0.04 * expected.norm()


def test_pieces_change_nothing(monkeypatch):
    whole = changes(ours, randn(4, 7, 100))
    monkeypatch.setattr(adamw8bit, "PIECE_ELEMENTS", 250)
    torch.testing.assert_close(changes(ours, randn(4, 7, 100)), whole, rtol=0, atol=2e-7)


def test_the_second_moment_decays_beside_one_that_does_not():
    gradients = torch.zeros(301, 32, 64)
    gradients[0], gradients[:, :, 0], gradients[-1, :, 1:] = 1.0, 1.0, 0.01
    gradients[0, :, 0] = 1000**0.5  # its second moment, and so the block's scale, is constant
    found, expected = (changes(make, gradients)[-1, :, 1:].mean().item() for make in (ours, torchs))
    assert found == pytest.approx(expected, rel=0.03)  # without the decay it is 14% smaller


@pytest.mark.parametrize("small", [0.0, 1e-30, 1e-12, 1e-7, 1e-4])
def test_an_outlier_does_not_blow_up_its_neighbours(small):
    gradients = randn(20, 4, 64) * small
    gradients[:, 1:, 0] = 100.0
    found, expected = changes(ours, gradients), changes(torchs, gradients)
    assert found[..., 1:].abs().max() <= 1.1 * expected[..., 1:].abs().max()
    torch.testing.assert_close(found[:, 1:, 0], expected[:, 1:, 0], rtol=0.05, atol=0)


def test_bf16_weights_keep_updates_below_their_spacing():
    moved = changes(ours, torch.ones(20, 64, 64), torch.bfloat16).sum(0).mean().item()
    assert moved == pytest.approx(-20 * SETTINGS["lr"], rel=0.03)


@pytest.mark.parametrize(("shape", "most"), [((8, 576), 2.07), ((8, 100), 2.09), ((576, 16), 2.25)])
def test_the_bytes_of_state_a_parameter(shape, most):
    optimizer = ours(weight := nn.Parameter(torch.ones(shape)))
    weight.grad = torch.ones(shape)
    optimizer.step()
    held = [x.untyped_storage().nbytes() for x in optimizer.state[weight].values() if x.ndim]
    assert 2 < sum(held) / weight.numel() <= most
