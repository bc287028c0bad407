"""Becomes `python ARGUMENTS...` in an environment that can run this clone of torchft.

That is this interpreter's if it has the dependencies, and otherwise .venv, which is made if need be.
Only the standard library may be used here, and a Python that is too old must get as far as saying so.
"""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
VENV_PYTHON = VENV / "bin" / "python"
LOCK = VENV / ".lock"
UNFINISHED = VENV / ".unfinished"
OLDEST_PYTHON = (3, 11)


def main() -> None:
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
    from importlib import metadata

    def numbers(version: str) -> "list[int]":
        return [int(part) for part in re.split(r"[^\d.]", version)[0].split(".") if part]

    try:
        installed = numbers(metadata.version(re.split(r"[^\w.-]", requirement)[0]))
    except metadata.PackageNotFoundError:
        return False
    bounds = re.findall(r"(>=|<)([\d.]+)", requirement)
    return all((installed >= numbers(bound)) == (sign == ">=") for sign, bound in bounds)


def venv_is_ready() -> bool:
    # The mark is looked at last, because another node may begin while the check runs.
    check = [str(VENV_PYTHON), __file__, "--check"]
    return VENV_PYTHON.exists() and subprocess.call(check) == 0 and not UNFINISHED.exists()


def make_venv() -> None:
    if sys.version_info < OLDEST_PYTHON:
        leave(2, f"error: {sys.executable} is too old. Set PYTHON to a Python of version 3.11 or newer")
    try:
        VENV.mkdir(exist_ok=True)
        with LOCK.open("a") as lock:
            say(f"setting up {VENV}, which takes some minutes the first time")
            fcntl.flock(lock, fcntl.LOCK_EX)  # nodes that share the clone take turns
            if not venv_is_ready():
                install(lock.fileno())
    except OSError as error:
        leave(2, f"error: cannot make {VENV}: {error}. Set PYTHON to an environment that has torchft's needs")
    except subprocess.CalledProcessError:
        leave(1, f"error: could not set up {VENV}, for the reason above. The same command tries again")


def install(lock: int) -> None:
    def run(*command: object) -> None:
        # The lock goes along, in case pip outlives this process.
        subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr, pass_fds=[lock])

    # An interrupted install is not to be trusted. A .venv of the user's own is only added to.
    if UNFINISHED.exists() or not VENV_PYTHON.exists():
        UNFINISHED.touch()
        base = os.path.realpath(sys.executable)
        for folder in ("bin", "lib"):
            shutil.rmtree(VENV / folder, ignore_errors=True)
        run(base, "-m", "venv", VENV)
    pip = [VENV_PYTHON, "-m", "pip", "--disable-pip-version-check", "--quiet"]
    run(*pip, "install", "--constraint", ROOT / "constraints.txt", "--editable", ROOT)
    UNFINISHED.unlink(missing_ok=True)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def leave(code: int, message: str) -> None:
    say(message)
    sys.exit(code)


if __name__ == "__main__":
    main()
