"""A toy clone for run_train.sh, with stand-ins for venv and pip."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

VENV = """
import os, pathlib, sys
folder = pathlib.Path(sys.argv[1])
(folder / "bin").mkdir()
(folder / "bin" / "python").symlink_to(sys.executable)
(folder / "pyvenv.cfg").write_text(f"home = {os.path.dirname(sys.executable)}")
"""
PIP = """
import os, pathlib, sys, sysconfig, time
info = pathlib.Path(sysconfig.get_path("purelib"), "needed-2.0.dist-info")
info.mkdir(parents=True)
(info / "METADATA").write_text("Name: needed\\nVersion: 2.0+cpu")
with open(pathlib.Path(sys.argv[-1], "installs"), "a") as installs:
    print(sys.argv[-3], file=installs)
time.sleep(float(os.environ.get("PIP_SECONDS", 0)))
sys.exit(int(os.environ.get("PIP_CODE", 0)))
"""


def toy_clone(tmp_path):
    clone = tmp_path / "my clone"
    files = {"stand-ins/venv.py": VENV, "stand-ins/pip.py": PIP, "torchft/__init__.py": ""}
    files["torchft/__main__.py"] = "import sys; print(sys.prefix, *sys.argv[1:], sep='\\n')"
    files["scripts/in_environment.py"] = (ROOT / "scripts" / "in_environment.py").read_text()
    for name, text in files.items():
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        (clone / name).write_text(text)
    shutil.copy(ROOT / "run_train.sh", clone)
    require(clone, "needed>=1.10,<3")
    return clone


def require(clone, requirement):
    (clone / "pyproject.toml").write_text(f'[project]\ndependencies = ["{requirement}"]')


def start(clone, **variables):
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(clone / "stand-ins")} | variables
    command = [clone / "run_train.sh", "two words"]
    return subprocess.Popen(command, cwd=clone.parent, env=environment, stdout=subprocess.PIPE, text=True)


def outcome(process):
    output = process.communicate(timeout=60)[0]
    return process.returncode, output.splitlines()


def installs(clone):
    return (clone / "installs").read_text().splitlines() if (clone / "installs").exists() else []
