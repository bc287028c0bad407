"""A stand-in for nvidia-smi."""

import os

SCRIPT = """#!/bin/sh
case "$1" in
*compute_cap) printf '{with_capabilities}'; exit {code};;
*) printf '{without}'; exit {code};;
esac
"""


def path_with_nvidia_smi(folder, driver, *capabilities, failure=None):
    """A PATH on which nvidia-smi lists these GPUs, or prints `failure`. Before 510 it knows no capability."""
    listing = "".join(f"{driver}, {capability}\\n" for capability in capabilities)
    if driver and int(driver.split(".")[0]) < 510:
        listing = 'Field "compute_cap" is not a valid field to query.'
    answers = {"with_capabilities": failure or listing, "without": failure or f"{driver}\\n"}
    program = folder / "nvidia-smi"
    program.write_text(SCRIPT.format(**answers, code=int(failure is not None)))
    program.chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"
