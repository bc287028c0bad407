"""How run_train.sh finds or makes its environment, in a toy clone with stand-ins for venv and pip."""

import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness.processes import wait_for
from tests.support.clone import ROOT, installs, outcome, require, start, toy_clone


@pytest.fixture
def clone(tmp_path):
    return toy_clone(tmp_path)


def test_an_interpreter_that_has_the_dependencies_is_used_as_it_is(clone):
    require(clone, "torch>=2.11")
    (clone.parent / "torchft.py").write_text("raise SystemExit('from the working directory')")
    assert outcome(start(clone)) == (0, [sys.prefix, "launch", "two words"])
    assert not (clone / ".venv").exists()


def test_a_dependency_of_older_pythons_is_not_missed(clone):
    require(clone, "needed; python_version < '3.11'")
    assert outcome(start(clone))[1][0] == sys.prefix
    require(clone, "needed; python_version < '3.100'")
    assert outcome(start(clone))[1][0] == str(clone / ".venv")


def test_a_version_out_of_range_does_not_count(clone):
    require(clone, "torch>=2.2,<2.9")
    assert outcome(start(clone))[1][0] == str(clone / ".venv")


@pytest.mark.slow
def test_racing_nodes_make_one_environment_and_later_runs_reuse_it(clone):
    nodes = [start(clone, PIP_SECONDS="0.5") for _ in range(2)]
    outcomes = [*map(outcome, nodes), outcome(start(clone))]
    assert outcomes == [(0, [str(clone / ".venv"), "launch", "two words"])] * 3
    assert installs(clone) == [str(clone / "constraints.txt")]


@pytest.mark.slow
def test_a_half_made_environment_is_made_again(clone):
    assert outcome(start(clone, PIP_CODE="1")) == (1, [])
    interrupted = start(clone, PIP_SECONDS="60")
    wait_for(lambda: len(installs(clone)) == 2)
    interrupted.send_signal(signal.SIGTERM)
    assert outcome(interrupted) == (75, [])
    assert (outcome(start(clone))[0], len(installs(clone))) == (0, 3)


def test_a_python_that_does_not_exist_is_a_mistake(clone):
    assert outcome(start(clone, PYTHON=str(clone / "python"))) == (2, [])


def test_the_constraints_pin_every_requirement_within_its_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    written = (line.split("==") for line in lines if not line.startswith("#"))
    pins = {canonicalize_name(name): version for name, version in written}
    for group in [project["dependencies"], *project["optional-dependencies"].values()]:
        for requirement in map(Requirement, group):
            if requirement.name != project["name"]:
                assert pins[canonicalize_name(requirement.name)] in requirement.specifier


def test_the_scripts_pass_shellcheck():
    shellcheck = Path(sys.executable).with_name("shellcheck")
    subprocess.run([shellcheck, ROOT / "run_train.sh", *ROOT.glob("examples/*.sbatch")], check=True)
