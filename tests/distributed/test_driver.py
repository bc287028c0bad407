"""A node with GPUs never runs on its CPUs by accident. nvidia-smi is a stand-in here."""

import pytest
import torch

from tests.support.nvidia_smi import path_with_nvidia_smi
from tests.support.runs import tiny_config
from torchft import Trainer, UserError, load_model
from torchft.cli.main import main
from torchft.distributed.cuda_builds import BUILDS, TORCH_VERSION
from torchft.distributed.device import claim_device
from torchft.distributed.driver import check_kernels_exist


@pytest.fixture
def node(tmp_path, monkeypatch):
    def describe(cuda, *gpus, **options):
        monkeypatch.setenv("PATH", path_with_nvidia_smi(tmp_path, *gpus, **options))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)

    return describe


@pytest.mark.parametrize(
    ("cuda", "gpus", "message"),
    [
        ("13.0", ("550.54.15", "9.0"), r"550\.54\.15, is too old .* CUDA 13\.0.* 580 .*\+cu126 --index-url"),
        ("13.0", ("570.86", "10.0"), r"570\.86, is too old .*\+cu129"),
        ("13.0", ("470.82", "8.0"), r"470\.82, is too old .* Upgrade the driver"),
        (None, ("580.65", "9.0", "9.0"), r"built for CPUs.* 580\.65.*\+cu130"),
        ("13.0", ("580.65", "9.0"), r"cannot start them on driver 580\.65 .* Check CUDA_VISIBLE_DEVICES"),
    ],
)
def test_the_error_names_the_driver_the_build_and_what_to_install(node, monkeypatch, cuda, gpus, message):
    node(cuda, *gpus)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    with pytest.raises(UserError, match=message):
        claim_device()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert claim_device().type == "cpu"


def test_a_broken_driver_is_an_error_and_a_node_without_gpus_is_not(node):
    node("13.0", None, failure="Failed to initialize NVML: Driver/library version mismatch")
    with pytest.raises(UserError, match="reboot"):
        claim_device()
    node("13.0", None, failure="No devices were found")
    assert claim_device().type == "cpu"


def test_without_nvidia_smi_torchs_own_count_and_reason_are_used(node, monkeypatch):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update")

    node("13.0", None)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "init", too_old)
    with pytest.raises(UserError, match=r"CUDA 13\.0.*found version 12040.*\+cu126"):
        claim_device()


def test_every_way_in_stops(node, tiny_model, tmp_path, capsys):
    node("13.0", "550.54.15", "9.0")
    for start in (lambda: Trainer(tiny_config(tmp_path / "run")), lambda: load_model(tiny_model)):
        with pytest.raises(UserError, match="too old"):
            start()
    assert main(["train", "--config=debug.toml", f"--run.dir={tmp_path}/run"]) == 2
    assert "too old" in capsys.readouterr().err
    assert next(load_model(tiny_model, device="cpu").parameters()).is_cpu


def test_the_launcher_starts_no_rank(node, tmp_path):
    from torchft.launcher.agent import Agent
    from torchft.launcher.environment import read_settings
    from torchft.launcher.process import StopRequest

    node("13.0", "550.54.15", "9.0")
    with pytest.raises(UserError, match="too old"):
        Agent(read_settings({}), tiny_config(tmp_path / "run"), [], StopRequest())


@pytest.mark.parametrize(
    ("targets", "gpu", "fix"),
    [
        (["sm_75", "sm_86", "sm_90a"], (8, 9), None),
        (["sm_75", "compute_90"], (10, 0), None),
        (["sm_75", "sm_90", "compute_120"], (7, 0), "cu126"),
        (["sm_70", "sm_90"], (10, 0), "cu130"),
    ],
)
def test_a_build_without_kernels_for_the_gpu_is_refused(node, monkeypatch, targets, gpu, fix):
    node("12.6", "580.65", f"{gpu[0]}.{gpu[1]}")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: targets)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GPU")
    if fix is None:
        check_kernels_exist(0)
    else:
        with pytest.raises(UserError, match=rf"has no kernels for the GPU.*\+{fix}"):
            check_kernels_exist(0)


@pytest.mark.skipif(not torch.__version__.startswith(TORCH_VERSION), reason="the table is of another torch")
def test_the_builds_are_those_that_torch_lists():
    for build in BUILDS:
        gpus = torch.cuda.PYTORCH_RELEASES_CODE_CC[build.cuda]["x86_64"]
        assert (build.oldest_gpu, build.newest_gpu[0]) == (divmod(min(gpus), 10), max(gpus) // 10)
