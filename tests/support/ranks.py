"""The harness's ranks, set up for tests."""

from harness.ranks import PRELOADED, PROCESSES, free_port, run_ranks, start_ranks

__all__ = ["free_port", "run_ranks", "start_ranks"]

# A function that a test gives to its ranks may use pytest, which each rank would otherwise import anew.
PROCESSES.set_forkserver_preload([*PRELOADED, "pytest"])
