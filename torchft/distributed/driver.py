"""This module refuses a node whose GPUs this build of torch cannot use, and says what to install.

Without that, a run would quietly train on the node's CPUs.
"""

import torch

from torchft.distributed.cuda_builds import (
    BUILDS,
    TORCH_VERSION,
    Driver,
    best_build,
    find_driver,
    gpus_are_hidden,
    oldest_driver,
)
from torchft.errors import UserError

_OR_THE_CPU = 'To use the CPU, set CUDA_VISIBLE_DEVICES=""'


def refuse_unusable_gpus() -> None:
    """Raise a UserError if the node has GPUs that the user has not hidden, and torch cannot start CUDA."""
    if torch.cuda.is_available() or gpus_are_hidden():
        return
    driver = find_driver()
    # torch counts GPUs through NVML, which works on any driver.
    if driver is None and torch.cuda.device_count() == 0:
        return
    raise UserError(f"this node has GPUs, but {_why_unusable(driver)}. {_OR_THE_CPU}")


def check_kernels_exist(index: int) -> None:
    """Raise a UserError if this build of torch has no kernels for the GPU of that `index`."""
    if torch.version.hip or not (targets := torch.cuda.get_arch_list()):
        return
    gpu = torch.cuda.get_device_capability(index)
    for target in targets:  # such as sm_86, sm_90a or compute_120
        kind, _, number = target.partition("_")
        built_for = divmod(int(number.rstrip("af")), 10)
        # Machine code runs within its major version. PTX is compiled for any later GPU.
        if built_for <= gpu and (kind == "compute" or built_for[0] == gpu[0]):
            return
    driver = find_driver()
    raise UserError(
        f"{_this_torch()} has no kernels for the {torch.cuda.get_device_name(index)}, of compute capability "
        f"{gpu[0]}.{gpu[1]}. {_what_to_install(Driver(driver.version if driver else None, (gpu,)))}"
    )


def _why_unusable(driver: Driver | None) -> str:
    """Explain why torch cannot start the GPUs, and the way on, as the end of "this node has GPUs, but".

    `driver` is None if nvidia-smi gave no answer.
    """
    cuda = torch.version.cuda
    if driver and driver.version is None:
        return "nvidia-smi cannot reach their driver. If it was just upgraded, reboot the node"
    if driver and cuda is None:
        return (
            f"{_this_torch()} cannot use them. Their driver is {driver.version}. {_what_to_install(driver)}"
        )
    needed = oldest_driver(cuda) if cuda else None
    if driver and needed and driver.branch < needed:
        return (
            f"their driver, {driver.version}, is too old for {_this_torch()}, which needs driver {needed} or "
            f"newer. {_what_to_install(driver)}"
        )
    if driver:
        return (
            f"{_this_torch()} cannot start them on driver {driver.version} ({_cuda_error()}). "
            "Check CUDA_VISIBLE_DEVICES, and that the job or the container is given the GPUs"
        )
    return f"{_this_torch()} cannot start them ({_cuda_error()}). {_what_to_install(Driver(None))}"


def _cuda_error() -> str:
    """Try to start CUDA, and return the first sentence of torch's error.

    That sentence has the version of a driver that is too old.
    """
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return str(error).strip().split("\n")[0].split(". ")[0]
    return "torch.cuda.is_available() is false"


def _this_torch() -> str:
    """Describe the installed torch for a message, such as "torch 2.13.0 (built for CUDA 13.0)"."""
    if torch.version.cuda:
        platform = f"CUDA {torch.version.cuda}"
    elif torch.version.hip:
        platform = "ROCm"
    else:
        platform = "CPUs"
    return f"torch {torch.__version__} (built for {platform})"


def _what_to_install(driver: Driver) -> str:
    """Return a sentence of advice: the command that installs a torch for `driver`, or why there is none."""
    oldest = min(build.oldest_driver for build in BUILDS)
    # Where the driver is unknown, name a build that any supported one runs.
    build = best_build(driver if driver.version else Driver(str(oldest), driver.capabilities))
    if build is None and driver.version and driver.branch < oldest:
        return f"Upgrade the driver: no build of torch {TORCH_VERSION} runs on one before {oldest}"
    if build is None:
        return f"No build of torch {TORCH_VERSION} runs on this GPU"
    return (
        f"Install the build for CUDA {build.cuda}: "
        f"pip install torch=={TORCH_VERSION}+{build.tag} --index-url {build.index}"
    )
