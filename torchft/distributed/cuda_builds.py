"""PyTorch's builds for CUDA, and which of them this node's NVIDIA driver and GPUs can run.

run_train.sh uses this before anything is installed, so it imports only the standard library.
"""

import os
import re
import subprocess
from dataclasses import dataclass

Capability = tuple[int, int]

_NVIDIA_SMI_SECONDS = 120  # it starts each GPU, unless the driver keeps them started
_VERSION_MISMATCH = "version mismatch"  # of a driver that was upgraded with no reboot


@dataclass(frozen=True)
class Driver:
    """The NVIDIA driver of a node that has GPUs, as nvidia-smi describes it."""

    version: str | None  # such as "550.54.15". None if the driver is broken
    capabilities: tuple[Capability, ...] = ()  # of the GPUs. Drivers before 510 do not say

    @property
    def branch(self) -> int:
        return int(self.version.split(".")[0]) if self.version else 0


@dataclass(frozen=True)
class Build:
    """One of PyTorch's builds. It runs on any driver for its major version of CUDA, or a later one."""

    cuda: str
    oldest_driver: int
    oldest_gpu: Capability
    newest_gpu: Capability

    @property
    def tag(self) -> str:
        return "cu" + self.cuda.replace(".", "")

    @property
    def index(self) -> str:
        return f"https://download.pytorch.org/whl/{self.tag}"

    def runs_on(self, driver: Driver, gpu: Capability | None) -> bool:
        has_kernels = gpu is None or self.oldest_gpu <= gpu <= self.newest_gpu
        return driver.branch >= self.oldest_driver and has_kernels


# Of the torch in constraints.txt, best first. torch lists their GPUs in torch.cuda.PYTORCH_RELEASES_CODE_CC.
TORCH_VERSION = "2.13.0"
BUILDS = [
    Build("13.0", 580, (7, 5), (12, 9)),
    Build("12.6", 525, (5, 0), (9, 0)),
    Build("12.9", 525, (7, 5), (12, 9)),
]
PYPI_BUILD = BUILDS[0]


def oldest_driver(cuda: str) -> int | None:
    """The first driver that runs this version of CUDA, if it is known."""
    major = cuda.split(".")[0]
    return next((build.oldest_driver for build in BUILDS if build.cuda.split(".")[0] == major), None)


def best_build(driver: Driver) -> Build | None:
    """The first build that runs on all the node's GPUs, or else on its newest one."""
    everyone = driver.capabilities or (None,)
    for gpus in (everyone, (max(driver.capabilities, default=None),)):
        for build in BUILDS:
            if all(build.runs_on(driver, gpu) for gpu in gpus):
                return build
    return None


def gpus_are_hidden() -> bool:
    """Whether the user has asked for the CPU, in the way that all CUDA programs understand."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "all").strip() in ("", "-1", "NoDevFiles")


def find_driver() -> Driver | None:
    """None on a node where this process is given no NVIDIA GPU. CUDA_VISIBLE_DEVICES has no effect on it."""
    for fields in ("driver_version,compute_cap", "driver_version"):
        command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
        try:
            answer = subprocess.run(command, capture_output=True, text=True, timeout=_NVIDIA_SMI_SECONDS)
        except OSError:
            return None
        except subprocess.TimeoutExpired:
            return Driver(None)
        if _VERSION_MISMATCH in answer.stdout + answer.stderr:
            return Driver(None)
        if version := re.search(r"^\d+(\.\d+)+", answer.stdout, re.MULTILINE):
            gpus = re.findall(r", (\d+)\.(\d+)$", answer.stdout, re.MULTILINE)
            return Driver(version[0], tuple((int(major), int(minor)) for major, minor in gpus))
    return None
