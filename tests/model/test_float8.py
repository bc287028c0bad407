"""fp8-mixed: which products are in float8, and that the layout still does not change a run."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.llamas import PLAIN, assert_near, loss_and_gradients, random_batch, random_llama
from tests.support.models import write_tiny_model
from tests.support.runs import tiny_config, train
from torchft import Config, ConfigError, DtypePolicy, Trainer, load_model
from torchft.kernels.fused_linear import Identity, Layer, fused_linears
from torchft.model.adapter_call import ADAPTER_ON
from torchft.model.linear import Linear
from torchft.model.policy import refuse_unfit_policy
from torchft.precision import DtypeSupport, resolve_policy

BF16, FP8 = torch.bfloat16, {"precision.policy": "fp8-mixed"}
FORMS = {
    "plain": Linear.forward,
    "fused": lambda layer, x: fused_linears([Layer.of(layer, len(x), ADAPTER_ON)], False, Identity, x)[0],
}


def rounded(matrix):
    """Each row to the nearest of e4m3's values, listed from its definition, with its largest at 448."""
    steps = [m / 8 * 2.0**-6 for m in range(8)] + [
        (1 + m / 8) * 2.0**e for e in range(-6, 9) for m in range(8)
    ]
    grid = torch.tensor(steps[:-1], dtype=torch.float64)
    scales = matrix.detach().double().abs().amax(1, keepdim=True) / 448
    nearest = ((matrix.detach() / scales).abs()[..., None] - grid).abs().argmin(-1)
    return matrix.detach().sign() * grid[nearest] * scales


@pytest.fixture
def operands():
    torch.manual_seed(0)
    layer = Linear(64, 48).to(BF16)
    layer.float8 = True
    sizes = torch.logspace(-6, 3, 10)[:, None]  # one scale for the whole tensor would zero the small rows
    return (
        layer,
        (torch.randn(10, 64) * sizes).to(BF16).requires_grad_(),
        (torch.randn(10, 48) * sizes).to(BF16),
    )


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_forward_and_the_inputs_gradient_are_rounded_by_row_and_the_weights_is_not(form, operands):
    layer, x, grad = operands
    y = form(layer, x)
    y.backward(grad)
    # bf16 values now and then lie halfway between two of float8's.
    assert_near(y, rounded(x) @ rounded(layer.weight).T, 0.02)
    assert_near(x.grad, rounded(grad) @ rounded(layer.weight.T).T, 0.02)
    assert_near([layer.weight.grad], [grad.double().T @ x.double()], 0.004)
    assert (y - x @ layer.weight.T).norm() > 0.02 * y.norm()


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_token_does_not_depend_on_its_neighbours(form, operands):
    layer, x, _ = operands
    assert form(layer, x[:3]).equal(form(layer, x)[:3])
    assert not form(layer, 0 * x).any()


@pytest.mark.parametrize("options", [{}, {"adapter": {}}, {"adapter": {}, "quantize": True}], ids=str)
def test_the_blocks_large_products_run_in_float8(options):
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen[operator.overloadpacket.__name__] += 1
            return operator(*args, **kwargs or {})

    seen, batch, options = Counter(), random_batch(), options | {"dtype": BF16, "float8": True}
    with Products():
        found = loss_and_gradients(random_llama(**options), batch)
    # Two for each of 14 layers. Under an adapter, nothing needs the gradient of the first block's input.
    assert seen["_scaled_mm"] == 28 - 3 * ("adapter" in options)
    assert_near(found, loss_and_gradients(random_llama(kernels=PLAIN, **options), batch), 0.35)


@pytest.mark.slow
@pytest.mark.parametrize("method", [{}, {"adapter.rank": 4}], ids=["full", "lora"])
def test_the_layout_changes_the_run_by_rounding_only(method, tiny_model, tmp_path):
    def run(name, ranks=1, **changes):
        overrides = FP8 | method | {f"train.{key}": value for key, value in changes.items()}
        return train(tiny_config(tmp_path / name, tiny_model, overrides), ranks)

    whole = run("whole")
    for other in run("small", micro_batch_tokens=64), run("ranks", 3):
        assert [m.loss for m in other] == pytest.approx([m.loss for m in whole], rel=5e-3)
        assert [m.grad_norm for m in other] == pytest.approx([m.grad_norm for m in whole], rel=0.03)


def test_a_loaded_model_computes_in_float8(tiny_model):
    exact, found = (
        load_model(tiny_model, policy=name).logits(range(40)) for name in ("bf16-mixed", "fp8-mixed")
    )
    assert 0.02 < (found - exact).norm() / exact.norm() < 0.3


def test_a_gpu_without_float8_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA A100")
    policy = DtypePolicy.named("fp8-mixed")
    args = random_llama().args
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    refuse_unfit_policy(policy, args, DtypeSupport.of(torch.device("cuda")))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    with pytest.raises(ConfigError, match=r"fp8-mixed.*NVIDIA A100 has none.*bf16-mixed"):
        refuse_unfit_policy(policy, args, DtypeSupport.of(torch.device("cuda")))


def test_a_width_that_float8_cannot_take_is_refused(tmp_path):
    source = write_tiny_model(tmp_path / "model", intermediate_size=100)
    with pytest.raises(ConfigError, match="divide by 16, and this model has one of 100"):
        Trainer(tiny_config(tmp_path / "run", source, FP8))


def test_float8_needs_bf16_around_it():
    config = Config.from_toml("debug.toml", FP8 | {"precision.compute": "fp32"})
    with pytest.raises(ConfigError, match=r"precision\.compute = bf16"):
        resolve_policy(config.precision, "cpu")
