"""Runs a module as `python -m` does, in a process that has no need to import torch anew."""

import io
import runpy
import sys
from contextlib import redirect_stdout

from tests.support.ranks import run_ranks


def run_module(module, *command_lines):
    """Run `python -m module WORDS` for each list of words, and return the outputs. Each must succeed."""

    def run(words):
        sys.argv[1:] = map(str, words)
        with redirect_stdout(io.StringIO()) as output:
            try:
                runpy.run_module(module, run_name="__main__")
            except SystemExit as exit:
                assert not exit.code, f"{words} exited with {exit.code}:\n{output.getvalue()}"
        return output.getvalue()

    return run_ranks(1, lambda: [run(words) for words in command_lines], join=False)[0]
