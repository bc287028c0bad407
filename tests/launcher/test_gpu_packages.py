"""What run_train.sh installs for a node's GPUs, with stand-ins for nvidia-smi, venv and pip."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support.clone import ROOT, installs, outcome, require, start, toy_clone
from tests.support.nvidia_smi import path_with_nvidia_smi
from torchft.distributed.cuda_builds import TORCH_VERSION

pytestmark = pytest.mark.slow

FLA = "fla-core=="
PIP = """
import os, pathlib, sys, sysconfig
arguments = sys.argv[sys.argv.index("install") + 1 :]
with open(pathlib.Path(sys.prefix).parent / "installs", "a") as installs:
    print(*arguments, file=installs)
if os.environ.get("PIP_LACKS", "nothing") in " ".join(arguments):
    sys.exit(1)
asked = [word.removeprefix("torch==") for word in arguments if word.startswith("torch==")]
if asked or "--editable" in arguments:
    info = pathlib.Path(sysconfig.get_path("purelib"), "torch-2.dist-info")
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Name: torch\\nVersion: {[*asked, os.environ['PYPI_TORCH']][0]}")
"""


@pytest.fixture
def on(tmp_path):
    """Starts run_train.sh on a node with this driver and these GPUs, and gives pip's new command lines."""
    clone = toy_clone(tmp_path)
    (clone / "stand-ins/pip.py").write_text(PIP)
    (clone / "torchft/distributed").mkdir()
    for name in ("scripts/gpu_packages.py", "torchft/distributed/cuda_builds.py"):
        shutil.copy(ROOT / name, clone / name)
    # The real package needs its dependencies, which an empty .venv lacks.
    (clone / "torchft/__init__.py").write_text("import sys; assert 'gpu_packages' not in sys.argv[0]")
    require(clone, "torch>=2.11")
    # An interpreter with no packages.
    bare = tmp_path / "bare"
    bare.mkdir()
    make_empty_venv(clone, bare)

    def run(*gpus, **variables):
        before = len(installs(clone))
        node = {"PATH": path_with_nvidia_smi(tmp_path, *gpus), "CUDA_VISIBLE_DEVICES": "0"}
        defaults = {"PYTHON": str(bare / "bin/python"), "PYPI_TORCH": TORCH_VERSION}
        assert outcome(start(clone, **defaults | node | variables))[0] == 0
        return installs(clone)[before:]

    run.clone = clone
    return run


def make_empty_venv(clone, folder):
    subprocess.run([sys.executable, clone / "stand-ins/venv.py", folder], check=True)


def torch_of(clone):
    [metadata] = clone.glob(".venv/lib/*/site-packages/torch-2.dist-info/METADATA")
    return metadata.read_text().split()[-1]


@pytest.mark.parametrize(
    ("gpus", "build", "kernels"),
    [
        (("580.65", "8.9"), "", [FLA]),
        (("580.65", "9.0", "9.0"), "", [r"flash-attn-3\S+ --no-deps .* --index-url \S+/cu130", FLA]),
        (("550.54.15", "9.0"), "+cu126", [r"flash-attn-3\S+ --no-deps .* --index-url \S+/cu126", FLA]),
        (("580.65", "10.0"), "", [rf"flash-attn-4\[cu13\]==.* torch=={TORCH_VERSION} ", FLA]),
        (("570.86", "10.0"), "+cu129", [rf"flash-attn-4==.* torch=={TORCH_VERSION}\+cu129 ", FLA]),
        (("580.65", "7.0"), "+cu126", []),
        (("580.65", "6.1", "12.0"), "", [FLA]),
        (("470.82", "8.0"), "", []),
    ],
)
def test_a_new_environment_suits_the_driver_and_the_gpus(on, gpus, build, kernels):
    _, *later = on(*gpus)
    assert torch_of(on.clone) == TORCH_VERSION + build
    assert all(re.search(kernel, line) for kernel, line in zip(kernels, later, strict=True))
    assert on(*gpus) == []


def test_a_build_that_cannot_run_is_replaced_and_one_that_can_is_kept(on):
    assert len(on("550.54.15", "9.0", CUDA_VISIBLE_DEVICES="")) == 1
    on("550.54.15", "9.0", PIP_LACKS="cu126")
    assert torch_of(on.clone) == TORCH_VERSION
    torch, attention, _ = on("550.54.15", "9.0", PYTHON=str(on.clone / ".venv/bin/python"))
    assert "--force-reinstall" in torch and "flash-attn-3" in attention
    assert torch_of(on.clone) == f"{TORCH_VERSION}+cu126"
    assert on("580.65", "9.0") == []


def test_a_build_for_cpus_is_replaced(on):
    on("580.65", "8.0", PYPI_TORCH=f"{TORCH_VERSION}+cpu")
    assert torch_of(on.clone) == f"{TORCH_VERSION}+cu130"


def test_a_failure_to_install_attention_is_not_fatal_and_not_repeated(on):
    _, third, fourth, linear = on("580.65", "9.0", PIP_LACKS="flash-attn")
    assert "flash-attn-3" in third and "flash-attn-4" in fourth and FLA in linear
    assert on("580.65", "9.0") == []


@pytest.mark.parametrize("place", [".venv", "elsewhere"])
def test_an_environment_of_the_users_own_is_left_alone(on, place):
    own = on.clone / place
    own.mkdir()
    make_empty_venv(on.clone, own)
    pip = [own / "bin/python", on.clone / "stand-ins/pip.py", "install", f"torch=={TORCH_VERSION}"]
    subprocess.run(pip, env={"PYPI_TORCH": ""}, check=True)
    for driver in ("550.54.15", "580.65"):
        assert on(driver, "9.0", PYTHON=str(own / "bin/python")) == []


def test_the_builds_are_of_the_pinned_torch():
    assert f"torch=={TORCH_VERSION}" in (ROOT / "constraints.txt").read_text().splitlines()
