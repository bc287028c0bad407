"""Compiles the stand-in library in stand_in/, once for each version of it and of torch."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import subprocess
from pathlib import Path

SOURCES = Path(__file__).parent / "stand_in"
LIBRARY = "libcuda.so.1"
_OTHER_NAMES = ["libcuda.so", "libnvidia-ml.so.1"]  # for Triton's linker, and for NVML's users

_REPLACED = re.compile(r"__cuda|cuda[A-Z]|cu(?!File)[A-Z]|cublas|nccl")
# These return text and need no card, so the real libraries keep them.
_KEPT = re.compile(r"cudaGetError|cublas(Lt)?GetStatus|ncclGet(Last)?Error")


class CannotSimulate(Exception):
    """This machine or this environment lacks something that the simulation needs."""


def cache_folder() -> Path:
    """Where the library and Inductor's compiled kernels are kept between runs."""
    default = Path.home() / ".cache" / "torchft-simulated-gpu"
    return Path(os.environ.get("SIMULATED_GPU_CACHE", default)).absolute()


def built_library() -> Path:
    """The path of the library, which is compiled first if the cache lacks it."""
    packages = _site_packages()
    sources = [*sorted(SOURCES.iterdir()), Path(__file__)]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()[:12]
    folder = cache_folder() / f"library-{importlib.metadata.version('torch')}-{digest}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / LIBRARY).exists():
            _compile(packages, folder)
    return folder / LIBRARY


def _site_packages() -> Path:
    """The folder that holds torch and the CUDA wheels. torch is not imported, which would take seconds."""
    torch = importlib.util.find_spec("torch")
    if torch and torch.origin:
        packages = Path(torch.origin).parents[1]
        if (packages / "nvidia/cu13/include").is_dir() and (packages / "torch/lib/libtorch_cuda.so").exists():
            return packages
    raise CannotSimulate(
        "the simulated GPU needs a CUDA 13 build of torch, and this Python has none. "
        "Use .venv-2.11/bin/python, which .ci/run installs"
    )


def _compile(packages: Path, folder: Path) -> None:
    cuda_headers = packages / "nvidia/cu13/include"
    # The runtime's wheel lacks the folder crt/, which its headers include. Triton's has it.
    headers = [cuda_headers, packages / "nvidia/nccl/include", packages / "triton/backends/nvidia/include"]
    compiler = [os.environ.get("CC", "cc"), "-O1", "-fPIC", "-shared", "-pthread", "-Wl,-Bsymbolic"]
    compiler += [f"-I{each}" for each in headers]
    sources, unfinished = sorted(SOURCES.glob("*.c")), folder / "unfinished.so"

    # First the written functions alone, to learn which of those that torch and Triton call are left.
    _run(*compiler, *sources, "-o", unfinished)
    wanted = _symbols("--undefined-only", *(packages / "torch/lib").glob("*.so"))
    wanted |= set(re.findall(r"\bcu[A-Z]\w+", (cuda_headers / "cuda.h").read_text()))
    left = wanted - _symbols("--defined-only", unfinished)
    names = sorted(name for name in left if _REPLACED.match(name) and not _KEPT.match(name))
    rest = folder / "rest.c"
    rest.write_text("".join(f"int {name}(void) {{ return 0; }}\n" for name in names))

    _run(*compiler, *sources, rest, f"-Wl,-soname,{LIBRARY}", "-ldl", "-o", unfinished)
    for name in _OTHER_NAMES:
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(LIBRARY)
    unfinished.rename(folder / LIBRARY)


def _symbols(which: str, *libraries: Path) -> set[str]:
    listing = _run("nm", "--dynamic", "--portability", which, *libraries)
    return set(re.findall(r"^\w+", listing, re.MULTILINE))


def _run(*command: str | Path) -> str:
    try:
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout
    except FileNotFoundError:
        raise CannotSimulate(f"cannot run {command[0]}. The simulated GPU needs a C compiler") from None
    except subprocess.CalledProcessError as error:
        raise CannotSimulate(f"cannot build the stand-in library:\n{error.stderr}") from None
