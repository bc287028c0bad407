import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_wheel_trains_outside_the_checkout_without_transformers(tmp_path):
    root, site = Path(__file__).parents[1], tmp_path / "site"
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=root, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert (site / "torchft/py.typed").exists()
    assert (site / "torchft/examples/train_any_model.py").exists()  # for a family that torchft lacks
    for package in ("transformers", "peft", "trl", "accelerate"):
        (site / f"{package}.py").write_text("raise ImportError")

    train = [sys.executable, "-m", "torchft", "train", "--config", "debug.toml"]
    environment = os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(train, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "warning" not in done.stderr.lower()
    assert str(site) in (tmp_path / "runs/debug/config.toml").read_text()
    assert (tmp_path / "runs/debug/export/model.safetensors").exists()
