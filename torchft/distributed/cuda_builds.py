"""This module lists PyTorch's builds for CUDA, and finds which of them a node's driver and GPUs can run.

run_train.sh uses it before anything is installed, so it imports only the standard library.
"""

import os
import re
import subprocess
from dataclasses import dataclass

Capability = tuple[int, int]  # a GPU's compute capability, such as (9, 0) for an H100

_NVIDIA_SMI_SECONDS = 120  # it starts each GPU, unless the driver keeps them started
_VERSION_MISMATCH = "version mismatch"  # of a driver that was upgraded with no reboot


@dataclass(frozen=True)
class Driver:
    """The NVIDIA driver of a node that has GPUs, as nvidia-smi describes it."""

    version: str | None  # such as "550.54.15". None if the driver is broken
    capabilities: tuple[Capability, ...] = ()  # of the GPUs. Drivers before 510 do not say

    @property
    def branch(self) -> int:
        """The first number of the driver's version, such as 550. It is 0 for a broken driver."""
        return int(self.version.split(".")[0]) if self.version else 0


@dataclass(frozen=True)
class Build:
    """A `Build` is one of PyTorch's builds. It runs on any driver for its major version of CUDA, or later."""

    cuda: str
    oldest_driver: int
    oldest_gpu: Capability
    newest_gpu: Capability

    @property
    def tag(self) -> str:
        """The build's label in a version of torch, such as "cu126"."""
        return "cu" + self.cuda.replace(".", "")

    @property
    def index(self) -> str:
        """The address from which pip installs the build."""
        return f"https://download.pytorch.org/whl/{self.tag}"

    def runs_on(self, driver: Driver, gpu: Capability | None) -> bool:
        """Return whether the build runs on `driver` and has kernels for `gpu`. An unknown GPU passes."""
        has_kernels = gpu is None or self.oldest_gpu <= gpu <= self.newest_gpu
        return driver.branch >= self.oldest_driver and has_kernels


# The builds of the torch in constraints.txt, best first. torch lists the GPUs of each in
# torch.cuda.PYTORCH_RELEASES_CODE_CC.
TORCH_VERSION = "2.13.0"
BUILDS = [
    Build("13.0", 580, (7, 5), (12, 9)),
    Build("12.6", 525, (5, 0), (9, 0)),
    Build("12.9", 525, (7, 5), (12, 9)),
]
PYPI_BUILD = BUILDS[0]


def oldest_driver(cuda: str) -> int | None:
    """Return the first driver branch that runs a version of CUDA, such as "12.6", or None if unknown."""
    major = cuda.split(".")[0]
    return next((build.oldest_driver for build in BUILDS if build.cuda.split(".")[0] == major), None)


def best_build(driver: Driver) -> Build | None:
    """Return the best build that runs on all the node's GPUs, or else on its newest one, or else None."""
    all_gpus = driver.capabilities or (None,)
    newest_gpu = (max(driver.capabilities, default=None),)
    for gpus in (all_gpus, newest_gpu):
        for build in BUILDS:
            if all(build.runs_on(driver, gpu) for gpu in gpus):
                return build
    return None


def gpus_are_hidden() -> bool:
    """Return whether the user has asked for the CPU, by hiding all GPUs with CUDA_VISIBLE_DEVICES."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "all").strip() in ("", "-1", "NoDevFiles")


def find_driver() -> Driver | None:
    """Ask nvidia-smi for the node's driver and GPUs. Return None if this process is given no NVIDIA GPU.

    CUDA_VISIBLE_DEVICES has no effect on the answer.
    """
    # An old driver rejects a query for compute_cap, so the second query asks for the version alone.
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
