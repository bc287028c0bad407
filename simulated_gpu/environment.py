"""The environment variables that put a process, and all that it starts, on a simulated card."""

import os
import sys
from pathlib import Path

from simulated_gpu.build import CannotSimulate, built_library, cache_folder
from simulated_gpu.cards import CARDS, COMMUNICATOR_MIB, CONTEXT_MIB

_DRIVER_VERSION = 13000
_OLD_DRIVER_VERSION = 12040  # what driver 550 can run


def environment(
    card: str, *, values: bool = False, ranks: int = 1, old_driver: bool = False, report: Path | None = None
) -> dict[str, str]:
    """This process's environment, with the simulation added. The arguments are the command line's options."""
    if ranks < 1 or (values and ranks > 1):
        raise CannotSimulate("there must be at least one rank, and with values only one: no other rank runs")
    library = built_library()
    settings = CARDS[card]._asdict() | {
        "card": card,
        "context_mib": CONTEXT_MIB,
        "communicator_mib": COMMUNICATOR_MIB,
        "driver_version": _OLD_DRIVER_VERSION if old_driver else _DRIVER_VERSION,
        "values": int(values),
        "ranks": ranks,
        "report": report.absolute() if report else "",
    }
    variables = dict(os.environ)
    variables |= {f"SIMULATED_GPU_{name.upper()}": str(value) for name, value in settings.items()}

    searched_first = {
        "LD_PRELOAD": library,
        "LD_LIBRARY_PATH": library.parent,
        "PYTHONPATH": Path(__file__).parent / "startup",
        "PATH": Path(sys.executable).parent,  # so `python`, `pytest` and `torchft` have this build of torch
    }
    for name, path in searched_first.items():
        variables[name] = os.pathsep.join(filter(None, [str(path), variables.get(name)]))

    variables.pop("CUDA_VISIBLE_DEVICES", None)  # which speaks of real cards
    mode = "values" if values else "full-size"
    return variables | {
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "TRITON_INTERPRET": str(int(values)),
        # Apart from a real card's, since what is tuned here is tuned blindly.
        "TORCHINDUCTOR_CACHE_DIR": str(cache_folder() / f"inductor-{card}-{mode}"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
