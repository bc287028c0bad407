"""Prints, as JSON, what this environment lacks for the node's NVIDIA GPUs, in arguments for `pip install`.

in_environment.py runs it in .venv, which may still be empty, and does the installing. The torchft package
cannot be imported there, so it puts torchft/distributed on the path for cuda_builds.py alone.
"""

import json
from importlib import metadata

from cuda_builds import (
    BUILDS,
    PYPI_BUILD,
    TORCH_VERSION,
    Build,
    Driver,
    best_build,
    find_driver,
    gpus_are_hidden,
)

# torch 2.13 unpacks two results from FlashAttention 4's forward, and since 4.0.0b19 it returns more. This
# release in turn uses names that CuTe DSL 4.6 has dropped.
FLASH_4_PINS = ["nvidia-cutlass-dsl==4.5.2", "quack-kernels==0.5.0", "apache-tvm-ffi==0.1.11"]
FLASH_4_VERSION = "4.0.0b15"
FLA_VERSION = "0.6.2"  # of flash-linear-attention's kernels, whose package is fla-core


def main() -> None:
    """Print pip's arguments for torch under "torch", and for each optional kernel under its kind."""
    driver = None if gpus_are_hidden() else find_driver()
    try:
        installed = metadata.version("torch")
    except metadata.PackageNotFoundError:
        installed = None
    needs = {
        "torch": torch_to_install(driver, installed) if driver else [],
        "attention": attention_to_install(driver, installed) if driver and installed else {},
        "linear-attention": linear_attention_to_install(driver, installed) if driver and installed else {},
    }
    print(json.dumps(needs))


def build_of(version: str) -> Build | None:
    """The build that a version of torch such as 2.13.0+cu126 names. PyPI's names none."""
    tag = version.partition("+")[2] or PYPI_BUILD.tag
    return next((build for build in BUILDS if build.tag == tag), None)


def torch_to_install(driver: Driver, installed: str | None) -> list[str]:
    """pip's arguments for the build of torch that this driver and its GPUs need.

    `installed` is the version of torch that is there, if any. The result is empty if that one runs here, if
    PyPI's will, or if no build does.
    """
    wanted = best_build(driver)
    if wanted is None:
        return []
    present = build_of(installed) if installed else PYPI_BUILD
    gpus = [gpu for gpu in driver.capabilities if wanted.runs_on(driver, gpu)]
    if present and all(present.runs_on(driver, gpu) for gpu in gpus or [None]):
        return []
    if installed and present is None and not installed.endswith("+cpu"):
        return []  # an unknown build, which someone has chosen by hand
    return [f"torch=={TORCH_VERSION}+{wanted.tag}", "--extra-index-url", wanted.index]


def attention_to_install(driver: Driver, installed: str) -> dict[str, list[str]]:
    """pip's arguments for each FlashAttention to try in turn. Only Hopper and Blackwell GPUs have any."""
    build = build_of(installed)
    generations = {major for major, _ in driver.capabilities}  # 9 is Hopper, and 10 Blackwell
    if build is None or not any(build.runs_on(driver, gpu) for gpu in driver.capabilities):
        return {}
    versions = {}
    if 9 in generations:
        # It needs only torch. It is not on PyPI, where anyone could take its name.
        options = ["--no-deps", "--force-reinstall", "--index-url", build.index]
        versions["FlashAttention 3"] = ["flash-attn-3==3.0.0", *options]
    if generations & {9, 10}:
        name = "flash-attn-4[cu13]" if build.cuda.startswith("13.") else "flash-attn-4"
        # Naming the installed torch makes pip fail rather than replace it.
        versions["FlashAttention 4"] = [f"{name}=={FLASH_4_VERSION}", *FLASH_4_PINS, f"torch=={installed}"]
    return versions


def linear_attention_to_install(driver: Driver, installed: str) -> dict[str, list[str]]:
    """pip's arguments for flash-linear-attention, which DeltaNet layers use on Ampere and newer GPUs."""
    build = build_of(installed)
    if build is None or not any(gpu >= (8, 0) and build.runs_on(driver, gpu) for gpu in driver.capabilities):
        return {}
    # It is a few megabytes of Python, and without its extras it asks for neither torch nor Triton.
    return {"flash-linear-attention": [f"fla-core=={FLA_VERSION}"]}


if __name__ == "__main__":
    main()
