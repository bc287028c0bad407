"""Which policy a model gets on a GPU. The CPU stands in for it, and says that it has the GPU's dtypes."""

import pytest
import torch

from tests.support.families import GEMMA, RECORDS, run_config, write_family
from tests.support.runs import assert_same_run, logged, train
from torchft import ConfigError, Trainer, load_model
from torchft.precision import DtypeSupport
from torchft.pretrained.saved_model import open_saved

T4 = DtypeSupport.of_nvidia("Tesla T4", (7, 5))
A100 = DtypeSupport.of_nvidia("NVIDIA A100", (8, 0))
LORA = {"adapter.rank": 4, "train.steps": 2}


@pytest.fixture
def on(monkeypatch):
    return lambda support: monkeypatch.setattr(DtypeSupport, "of", staticmethod(lambda device: support))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    write_family(folder, GEMMA, torch.bfloat16)
    return folder


def dtype_of(model):
    return next(model.parameters()).dtype


@pytest.mark.slow
def test_gemma_without_bf16_trains_as_in_fp32_on_a_narrow_base_and_resumes_anywhere(on, gemma, tmp_path):
    train(run_config(tmp_path / "fp32", gemma, LORA), train_data=RECORDS)
    on(T4)
    train(run_config(tmp_path / "whole", gemma, LORA), train_data=RECORDS)
    assert logged(tmp_path / "whole") == pytest.approx(logged(tmp_path / "fp32"), rel=1e-6)

    config = run_config(tmp_path / "resumed", gemma, LORA)
    train(config, stop_at=1, train_data=RECORDS)
    on(A100)
    with Trainer(config, train_data=RECORDS) as trainer:
        assert {w.dtype for w in trainer.model.parameters() if not w.requires_grad} == {torch.bfloat16}
    train(config, train_data=RECORDS)
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")


def test_auto_loads_gemma_in_fp32_and_a_llama_in_fp16(on, gemma, tiny_model):
    on(T4)
    assert dtype_of(load_model(gemma)) == dtype_of(open_saved(gemma).open()) == torch.float32
    assert dtype_of(load_model(tiny_model)) == dtype_of(open_saved(tiny_model).open()) == torch.float16
    on(A100)
    assert dtype_of(load_model(gemma)) == torch.bfloat16


def test_auto_loads_gpt_oss_in_fp32(on, family):
    on(T4)
    assert dtype_of(load_model(family("gpt_oss"))) == torch.float32


@pytest.mark.parametrize(
    ("support", "overrides", "message"),
    [
        (T4, {"precision.policy": "fp16-mixed"}, r'Gemma\'s activations overflow\. Use "auto"'),
        (A100, {"precision.policy": "fp16-mixed"}, r'Gemma\'s activations overflow\. Use "bf16-mixed"'),
        (A100, {"precision.compute": "fp16"}, r"precision\.compute .* overflow\. Leave it out"),
        (T4, {"precision.policy": "bf16-pure"}, r'the Tesla T4 does not have\. Use "auto"'),
        (T4, {"precision.compute": "bf16"}, r"precision\.compute .* the Tesla T4 does not have"),
    ],
)
def test_what_cannot_work_is_refused_with_no_weights_at_hand(
    on, gemma, tmp_path, support, overrides, message
):
    source = tmp_path / "small files"
    source.mkdir()
    for file in gemma.iterdir():
        if "safetensors" not in file.name:
            (source / file.name).symlink_to(file)
    on(support)
    with pytest.raises(ConfigError, match=message):
        Trainer(run_config(tmp_path / "run", source, overrides), train_data=RECORDS)
    with pytest.raises(ConfigError, match=message):
        open_saved(source, overrides=overrides).open()
    if "precision.policy" in overrides:
        with pytest.raises(ConfigError, match=message):
            load_model(source, policy=overrides["precision.policy"])


@pytest.mark.slow
def test_a_bf16_run_answers_on_a_gpu_without_bf16_but_does_not_resume_there(on, gemma, tmp_path, caplog):
    on(A100)
    train(config := run_config(tmp_path / "run", gemma, LORA), stop_at=1, train_data=RECORDS)
    on(T4)
    with pytest.raises(ConfigError, match=r"keeps its precision, .* Resume it on another GPU"):
        Trainer(config, train_data=RECORDS)
    assert dtype_of(open_saved(tmp_path / "run").open()) == torch.float32
    assert "so fp32 is used" in caplog.text
    with pytest.raises(ConfigError, match="does not have"):
        open_saved(tmp_path / "run", overrides={"precision.policy": "bf16-mixed"}).open()


def test_an_amd_gpu_of_capability_9_has_bf16_and_no_float8(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 4))
    assert DtypeSupport.of("cuda").float8
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert DtypeSupport.of("cuda") == DtypeSupport("a GPU under ROCm", is_gpu=True, bf16=True, float8=False)
