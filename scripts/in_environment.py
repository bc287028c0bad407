"""Becomes `python ARGUMENTS...` in an environment that can run this clone of torchft.

That is this interpreter's if it has the dependencies, and otherwise .venv, which is made if need be.
A .venv that was made here is also given the build of torch and the kernels that suit the node's GPUs.
Only the standard library may be used here, and a Python that is too old must get as far as saying so.
"""

import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
VENV_PYTHON = VENV / "bin" / "python"
LOCK = VENV / ".lock"
UNFINISHED = VENV / ".unfinished"  # exists while an install runs, and after one was interrupted
MADE_HERE = VENV / ".made-by-run-train"  # without it, .venv is the user's own
# For each kind of optional kernel in gpu_packages.py, the file that exists once installing it has been tried.
TRIED = {"attention": VENV / ".tried-flash-attention", "linear-attention": VENV / ".tried-linear-attention"}
OLDEST_PYTHON = (3, 11)
PIP_INSTALL = [VENV_PYTHON, "-m", "pip", "--disable-pip-version-check", "--quiet", "install"]
CONSTRAINTS = ["--constraint", ROOT / "constraints.txt"]


def main() -> None:
    """Choose or make the environment, and replace this process with its Python.

    With the one argument --check, only tell by the exit code whether this interpreter has the dependencies.
    """
    if sys.argv[1:] == ["--check"]:
        sys.exit(bool(lacking()))
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, lambda *_: leave(75, "stopped before training began"))
    python = sys.executable
    if lacking() or (Path(sys.prefix) == VENV and UNFINISHED.exists()):
        python = str(VENV_PYTHON)
        if "PYTHON" in os.environ:
            say(f"{sys.executable} lacks {', '.join(lacking()) or 'a finished install'}: using {VENV}")
        if not venv_is_ready():
            make_venv()
    if python == str(VENV_PYTHON) or Path(sys.prefix) == VENV:
        fit_to_gpus()
    # This clone's code, and nothing from the working directory that has a module's name.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    os.environ["PYTHONSAFEPATH"] = "1"
    os.execv(python, [python, *sys.argv[1:]])


def lacking() -> "list[str]":
    """The requirements of pyproject.toml that this interpreter does not meet."""
    if sys.version_info < OLDEST_PYTHON:
        return ["Python 3.11"]
    import tomllib

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return [requirement for requirement in project["dependencies"] if not is_met(requirement)]


def is_met(requirement: str) -> bool:
    """Whether a requirement such as "tokenizers>=0.21,<1" is installed, or is not needed here.

    Only what pyproject.toml uses is understood: the bounds >= and <, and the marker `python_version <`.
    """
    from importlib import metadata

    def numbers(version: str) -> "list[int]":
        """The leading numbers of a version: [2, 13, 0] for "2.13.0+cpu"."""
        return [int(part) for part in re.split(r"[^\d.]", version)[0].split(".") if part]

    only_before = re.search(r"; python_version < '([\d.]+)'", requirement)
    if only_before and list(sys.version_info[:2]) >= numbers(only_before[1]):
        return True
    try:
        installed = numbers(metadata.version(re.split(r"[^\w.-]", requirement)[0]))
    except metadata.PackageNotFoundError:
        return False
    bounds = re.findall(r"(>=|<)([\d.]+)", requirement)
    return all((installed >= numbers(bound)) == (sign == ">=") for sign, bound in bounds)


def venv_is_ready() -> bool:
    """Whether .venv exists, has the dependencies, and is not being installed into."""
    # The mark is looked at last, because another node may begin while the check runs.
    check = [str(VENV_PYTHON), __file__, "--check"]
    return VENV_PYTHON.exists() and subprocess.call(check) == 0 and not UNFINISHED.exists()


def make_venv() -> None:
    """Make .venv or complete it, unless another node does so first. Exit with a message if that fails."""
    if sys.version_info < OLDEST_PYTHON:
        leave(2, f"error: {sys.executable} is too old. Set PYTHON to a Python of version 3.11 or newer")
    try:
        VENV.mkdir(exist_ok=True)
        say(f"setting up {VENV}, which takes some minutes the first time")
        with locked() as lock:
            if not venv_is_ready():
                install(lock)
    except OSError as error:
        leave(2, f"error: cannot make {VENV}: {error}. Set PYTHON to an environment that has torchft's needs")
    except subprocess.CalledProcessError:
        leave(1, f"error: could not set up {VENV}, for the reason above. The same command tries again")


def install(lock: int) -> None:
    """Install torchft and its dependencies into .venv. `lock` is the descriptor that `locked` gives."""
    # An interrupted install is not to be trusted. A .venv of the user's own is only added to.
    torch = []
    if UNFINISHED.exists() or not VENV_PYTHON.exists():
        UNFINISHED.touch()
        base = os.path.realpath(sys.executable)
        for folder in ("bin", "lib"):
            shutil.rmtree(VENV / folder, ignore_errors=True)
        forget_tried_kernels()
        run(lock, base, "-m", "venv", VENV)
        MADE_HERE.touch()
        torch = gpu_needs()["torch"]
    run(lock, *PIP_INSTALL, *torch, *CONSTRAINTS, "--editable", ROOT)
    UNFINISHED.unlink(missing_ok=True)


def fit_to_gpus() -> None:
    """Install the torch and the optional kernels that this node's GPUs need, if .venv was made here.

    No failure here is fatal: the launcher refuses a torch that cannot run, and names what to install.
    """
    if not (MADE_HERE.exists() and os.access(VENV, os.W_OK) and os.access(LOCK, os.W_OK)):
        return
    needs = gpu_needs()
    if not (needs["torch"] or untried_kernels(needs)):
        return
    with locked() as lock:
        # Asked anew each time, since another node may have gone first, and the kernels depend on torch.
        if torch := gpu_needs()["torch"]:
            replace_torch(lock, torch)
        for kind, versions in untried_kernels(gpu_needs()).items():
            install_kernel(lock, versions, TRIED[kind])


def untried_kernels(needs: dict) -> "dict[str, dict[str, list[str]]]":
    """The optional kernels among `needs` that no earlier start has tried to install, by their kind."""
    return {kind: needs[kind] for kind, tried in TRIED.items() if needs.get(kind) and not tried.exists()}


def forget_tried_kernels() -> None:
    for tried in TRIED.values():
        tried.unlink(missing_ok=True)


def replace_torch(lock: int, torch: "list[str]") -> None:
    """Install another build of torch. `torch` is pip's arguments for it, starting with the requirement."""
    say(f"the torch in {VENV} cannot use this node's GPUs: installing {torch[0]}")
    UNFINISHED.touch()
    try:
        # NVIDIA's libraries for CUDA 12 and 13 overwrite each other's files, so all are installed again.
        run(lock, *PIP_INSTALL, "--force-reinstall", *torch, *CONSTRAINTS)
        forget_tried_kernels()
    except subprocess.CalledProcessError:
        say(f"could not install {torch[0]}, for the reason above")
    UNFINISHED.unlink()


def install_kernel(lock: int, versions: "dict[str, list[str]]", tried: Path) -> None:
    """Install the first of `versions` that pip can install, and record that in the file `tried`."""
    for name, arguments in versions.items():
        say(f"installing {name}, which is faster on this node's GPUs")
        try:
            run(lock, *PIP_INSTALL, "--only-binary", ":all:", *arguments, *CONSTRAINTS)
            break
        except subprocess.CalledProcessError:
            say(f"could not install {name}, for the reason above")
    else:
        say(f"going on with torch's own kernels. To try again, delete {tried}")
    tried.touch()


def gpu_needs() -> dict:
    """What .venv lacks for this node's GPUs: see gpu_packages.py."""
    if not shutil.which("nvidia-smi"):
        return {"torch": []}
    command = [str(VENV_PYTHON), str(ROOT / "scripts" / "gpu_packages.py")]
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "torchft" / "distributed")}
    return json.loads(subprocess.check_output(command, env=environment))


@contextmanager
def locked() -> "Iterator[int]":
    """Hold the lock by which nodes that share the clone take turns, and yield its file descriptor."""
    with LOCK.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock.fileno()


def run(lock: int, *command: object) -> None:
    """Run a command with its output on stderr, and raise if it fails."""
    # The lock goes along, in case pip outlives this process.
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr, pass_fds=[lock])


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def leave(code: int, message: str) -> None:
    say(message)
    sys.exit(code)


if __name__ == "__main__":
    main()
