"""Runs a module as `python -m` does, in a process that has no need to import torch anew."""

import io
import os
import runpy
import sys
from contextlib import redirect_stdout

from tests.support.ranks import run_ranks


def run_module(module, *command_lines, exit_code=0):
    """Run `python -m module WORDS` for each list of words, in one new process, and return the outputs."""
    environment = dict(os.environ)

    def run(words):
        os.environ.clear()  # of a rank's variables, which the module's own processes would inherit
        os.environ.update(environment)
        sys.argv[1:] = map(str, words)
        code = 0
        with redirect_stdout(io.StringIO()) as output:
            try:
                runpy.run_module(module, run_name="__main__")
            except SystemExit as ending:
                code = ending.code or 0
        assert code == exit_code, f"{words} exited with {code}:\n{output.getvalue()}"
        return output.getvalue()

    return run_ranks(1, lambda: [run(words) for words in command_lines], join=False)[0]
