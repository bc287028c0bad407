"""The start-up check: right kernels pass, wrong ones give way, and the ranks agree."""

import logging
import sys
from types import ModuleType

import pytest
import torch
from torch.nn import attention as torch_attention

from tests.support.flash import FlashOnTheCpu
from tests.support.llamas import GEMMA, GPT_OSS, checks_for
from tests.support.ranks import run_ranks
from tests.support.runs import tiny_config, train
from torchft import Trainer, TrainingError
from torchft.checkpoint.store import find_checkpoint
from torchft.distributed.device import compute_capability
from torchft.kernels import compile, fused_adamw, fused_linear, fused_loss, selection
from torchft.kernels.attention import cpu_attention, flash_attention
from torchft.kernels.flash_cache import FlashCache
from torchft.kernels.fused_block import FusedBlock
from torchft.kernels.fused_experts import GroupedMM
from torchft.kernels.selection import select_kernels
from torchft.model.kv_cache import KVCache

BF16 = torch.bfloat16
ALL_FUSED = {"attention": "CPU flash", "blocks": "fused", "loss": "fused, 512 rows at a time"}
MODELS = {
    "full": {"qkv_bias": True, "qk_norm": True},
    "lora": {"adapter": {"dropout": 0.1, "also_train": ["norm"], "train_tokens": [3]}},
    "qlora": {"adapter": {"targets": ["v_proj"], "rank": 1, "alpha": 512.0}, "quantize": True},
}


@pytest.fixture(autouse=True)
def _no_compiled_graphs():
    torch.compiler.reset()


def warnings_in(caplog):
    return [
        record.message
        for record in caplog.records
        if record.levelno >= logging.WARNING and "torchft" in record.name
    ]


def plant_wrong_gradient(patch, factor=1.1):
    right = fused_linear.SwiGLU.backward

    def backward(self, grad, second_needed):
        grad_gate, grad_up = right(self, grad, second_needed)
        return grad_gate, factor * grad_up

    patch(fused_linear.SwiGLU, "backward", backward)


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16])
@pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)
def test_right_kernels_pass_and_leave_the_global_generator_alone(options, dtype, caplog):
    state = torch.get_rng_state()
    assert select_kernels(checks_for(dtype=dtype, **options)).names == ALL_FUSED
    assert warnings_in(caplog) == [] and torch.get_rng_state().equal(state)


@pytest.mark.parametrize("fault", ["merge_sinks", "sinks_gradient"])
def test_a_kernel_that_gets_sinks_wrong_is_caught(fault, monkeypatch):
    checks = checks_for(dtype=BF16, **GPT_OSS)
    assert checks.attention(cpu_attention) is None
    monkeypatch.setattr(f"torchft.kernels.attention.{fault}", lambda *_: None)
    assert "differs" in checks.attention(cpu_attention)


@pytest.mark.parametrize(
    "dtype, float8, factor", [(torch.float32, False, 1.01), (BF16, False, 1.05), (BF16, True, 1.3)]
)
def test_a_wrong_gradient_in_a_block_is_caught(dtype, float8, factor, monkeypatch, caplog):
    checks = checks_for(dtype=dtype, adapter={}, float8=float8)
    assert select_kernels(checks).names == ALL_FUSED
    plant_wrong_gradient(monkeypatch.setattr, factor)
    chosen = select_kernels(checks)
    assert chosen.model.block is None and chosen.names == ALL_FUSED | {"blocks": "plain"}
    (warning,) = warnings_in(caplog)
    assert "the gradient of" in warning


def test_a_kernel_that_ignores_the_window_is_caught():
    checks = checks_for(dtype=BF16, **GEMMA)
    assert select_kernels(checks).names == ALL_FUSED
    assert "under a window" in checks.attention(
        lambda q, k, v, paths, window=None: cpu_attention(q, k, v, paths)
    )


def test_each_kind_of_block_is_checked(monkeypatch):
    """Only the last has an adapter."""
    checks = checks_for(adapter={"targets": ["layers.2.mlp.up_proj"]}, n_layers=3)
    monkeypatch.setattr(fused_linear, "_lora_A_gradients", lambda *_: {})
    assert "lora_A" in checks.block(FusedBlock(), cpu_attention)


def test_a_wrong_gradient_in_the_loss_is_caught(monkeypatch, caplog):
    right = fused_loss.softmax_pass
    monkeypatch.setattr(
        fused_loss,
        "softmax_pass",
        lambda x, factors, cap: right(x, factors if factors is None else 1.1 * factors, cap),
    )
    assert select_kernels(checks_for(dtype=BF16)).names == ALL_FUSED | {"loss": "plain"}
    assert "the gradient of the hidden states" in caplog.text


@pytest.mark.slow
def test_a_gradient_that_only_the_compiler_loses_is_caught(monkeypatch, caplog):
    """As torch 2.11 loses that of an autograd function's output that was updated in place."""

    def lossy(graph, inputs):
        return lambda *args: [y.detach() + 0 * y if y.ndim == 3 else y for y in graph(*args)]

    monkeypatch.setattr(compile, "BACKEND", lossy)
    names = select_kernels(checks_for(adapter={}), compile=True).names
    assert (names["blocks"], names["loss"]) == ("fused", "compiled, 512 rows at a time")
    assert "blocks: compiled failed its check" in caplog.text


@pytest.mark.slow
def test_a_wrong_gradient_on_one_rank_of_two_moves_both_to_the_plain_form(tiny_model, tmp_path):
    def run():
        messages = []
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: messages.append(record.getMessage())
        logging.getLogger("torchft").addHandler(handler)
        if torch.distributed.get_rank() == 1:
            plant_wrong_gradient(setattr)
        with Trainer(tiny_config(tmp_path / "planted", tiny_model)) as trainer:
            return (
                trainer.model.execution.kernels.block,
                messages,
                [metrics.grad_norm for metrics in trainer.steps()],
            )

    expected = [metrics.grad_norm for metrics in train(tiny_config(tmp_path / "right", tiny_model))]
    for kernel, messages, norms in run_ranks(2, run):
        assert kernel is None and "blocks: fused failed its check on rank 1" in messages[0]
        assert norms == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")]
)
@pytest.mark.parametrize("compiled", [False, True])
def test_running_out_of_memory_is_not_taken_for_a_bad_kernel(error, compiled, monkeypatch, tmp_path, caplog):
    def fail(*_):
        raise error

    monkeypatch.setattr(*(compile, "BACKEND") if compiled else (fused_linear.SwiGLU, "backward"), fail)
    with pytest.raises(TrainingError, match="out of memory: To need less memory"):
        Trainer(tiny_config(tmp_path, overrides={"parallel.compile": compiled}))
    assert "failed its check" not in caplog.text


@pytest.mark.slow
def test_a_compiler_that_fails_is_a_warning_with_its_cause(tmp_path, caplog):
    with torch._inductor.config.patch(
        {"cpp.cxx": (str(tmp_path / "no-such-compiler"),), "force_disable_caches": True}
    ):
        names = select_kernels(checks_for(), compile=True).names
    assert names == ALL_FUSED
    assert len(warnings_in(caplog)) == 2 and all("no-such-compiler" in text for text in warnings_in(caplog))


@pytest.mark.slow
def test_a_run_records_its_kernels_and_says_when_a_resume_gets_others(monkeypatch, tmp_path, caplog):
    config = tiny_config(tmp_path)
    train(config, stop_at=1)
    assert find_checkpoint(tmp_path).metadata["kernels"] == ALL_FUSED
    train(config, stop_at=2)
    assert "other kernels" not in caplog.text
    plant_wrong_gradient(monkeypatch.setattr)
    train(config)
    assert "other kernels" in caplog.text and 'blocks: was "fused", is now "plain"' in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("dtypes", [(BF16, BF16), (torch.float32, BF16), (BF16, torch.float32)], ids=str)
def test_adamw_that_rounds_to_nearest_is_caught(dtypes, monkeypatch):
    monkeypatch.setattr(compile, "BACKEND", "aot_eager")
    checks = checks_for(dtype=BF16)
    assert checks.adamw(*dtypes) is None
    monkeypatch.setattr(fused_adamw, "_store", lambda target, values, noise: target.copy_(values))
    assert "differ" in checks.adamw(*dtypes)


@pytest.fixture
def flash_choice(monkeypatch, caplog):
    """Chooses among the flash versions as on a GPU of some capability, with torch's own switch."""
    candidates = selection._attention_kernels
    on_gpu = checks_for("cuda", BF16)
    monkeypatch.setattr(selection, "_attention_kernels", lambda _, switch: candidates(on_gpu, switch))
    monkeypatch.setattr(selection, "compute_capability", lambda _: compute_capability(on_gpu.device))
    caplog.set_level(logging.INFO, "torchft")

    def choose(capability, installed=False, switch=True, **options):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
        if installed:
            package = ModuleType("flash_attn.cute.interface")
            package._flash_attn_fwd = package._flash_attn_bwd = None
            monkeypatch.setitem(sys.modules, package.__name__, package)
        with FlashOnTheCpu(**options):
            name = select_kernels(checks_for(dtype=BF16), switch_flash=switch).names["attention"]
        return name, torch_attention.current_flash_attention_impl()

    yield choose
    torch_attention.restore_flash_attention_impl(_raise_warn=False)
    torch_attention._fa4._fa4_import_module.cache_clear()


@pytest.mark.parametrize(
    "capability, installed, expected, advised",
    [
        (7, False, ("memory-efficient", None), False),
        (8, True, ("FlashAttention 2", None), False),
        (9, False, ("FlashAttention 2", None), True),
        (9, True, ("FlashAttention 4", "FA4"), False),
        (10, True, ("FlashAttention 4", "FA4"), False),
        (12, True, ("FlashAttention 2", None), False),
    ],
)
def test_the_fastest_attention_that_is_present_is_named(
    flash_choice, caplog, capability, installed, expected, advised
):
    assert flash_choice(capability, installed) == expected
    assert f"kernels: attention: {expected[0]};" in caplog.text and warnings_in(caplog) == []
    assert ("a newer FlashAttention" in caplog.text) == advised


@pytest.mark.parametrize(
    "capability, options, cache",
    [(8, {}, FlashCache), (8, {"reads_seqused_k": False}, KVCache), (7, {}, KVCache)],
)
def test_generation_gets_the_flash_cache_where_that_passes(
    flash_choice, monkeypatch, capability, options, cache
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    with FlashOnTheCpu(**options):
        chosen = select_kernels(checks_for(dtype=BF16), generates=True)
    assert chosen.model.cache is cache and chosen.names.keys() == ALL_FUSED.keys()


def test_an_amd_gpu_does_not_pass_for_hopper(flash_choice, monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert flash_choice(9, installed=True) == ("FlashAttention 2", None)
    assert "pip install" not in caplog.text and warnings_in(caplog) == []
    assert selection._check_experts(checks_for("cuda", BF16), "grouped", GroupedMM) == selection._ABSENT


def test_loading_a_model_leaves_the_switch_as_it_is(flash_choice):
    assert flash_choice(9, installed=True, switch=False) == ("FlashAttention 2", None)
    assert flash_choice(9, installed=True) == flash_choice(9, switch=False) == ("FlashAttention 4", "FA4")


def test_a_mask_aligned_to_the_first_key_is_caught_and_the_switch_put_back(flash_choice, caplog):
    assert flash_choice(9, installed=True, align_to_last_key=False) == ("SDPA", None)
    assert [text.partition(" failed")[0] for text in warnings_in(caplog)] == [
        "attention: FlashAttention 4",
        "attention: FlashAttention 2",
        "attention: memory-efficient",
    ]


def test_a_kernel_that_cannot_run_gives_way_with_its_error(monkeypatch, caplog):
    monkeypatch.setattr(selection, "cpu_attention", flash_attention)
    assert select_kernels(checks_for(dtype=BF16)).names == ALL_FUSED | {"attention": "SDPA"}
    assert "NotImplementedError: Could not run 'aten::_flash_attention_forward'" in caplog.text
