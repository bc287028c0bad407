"""The job's nodes, ranks and endpoint, from the environment and Slurm. Nothing here imports torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from torchft.errors import UserError

DEFAULT_PORT = 29400  # as torchrun's
_ANY_LOCAL_PORT = ("127.0.0.1", 0)


@dataclass(frozen=True)
class LaunchSettings:
    """The shape of a job: its nodes, this node's ranks, where the nodes meet, and when to restart."""

    ranks_here: int | None  # None: one for each visible GPU
    min_nodes: int
    max_nodes: int
    host: str  # of the rendezvous
    port: int  # 0: any free one
    max_restarts: int
    stalled_code: int | None = None  # the exit code of a start that stops with no new step saved


def read_settings(environment: Mapping[str, str]) -> LaunchSettings:
    """Read the job's settings from environment variables. Slurm's fill in those that the user left out."""
    given = {name: value.strip() for name, value in environment.items() if value.strip()}
    values = _slurm_defaults(given) | given
    ranks_name = "NPROC" if "NPROC" in values else "NGPU"
    min_nodes, max_nodes = _node_range(values.get("NNODES", "1"))
    if max_nodes > 1 and "RDZV_ENDPOINT" not in values:
        raise UserError(
            "with several nodes, set RDZV_ENDPOINT=host:port on each, naming the same one of them"
        )
    host, port = _endpoint(values["RDZV_ENDPOINT"]) if max_nodes > 1 else _ANY_LOCAL_PORT
    return LaunchSettings(
        ranks_here=_count(values, ranks_name, least=1),
        min_nodes=min_nodes,
        max_nodes=max_nodes,
        host=host,
        port=port,
        max_restarts=_count(values, "MAX_RESTARTS", least=0) or 0,
        stalled_code=_count(values, "STALLED_CODE", least=1),
    )


def _slurm_defaults(values: Mapping[str, str]) -> dict[str, str]:
    """NNODES and RDZV_ENDPOINT as Slurm's variables imply them, or nothing outside a Slurm job.

    A Slurm step's variables take precedence, since the step may have fewer nodes than its job.
    """

    def first_of(*names: str) -> str:
        return next((values[name] for name in names if name in values), "")

    if "SLURM_JOB_ID" not in values:
        return {}
    nodes = first_of("SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES", "SLURM_NNODES") or "1"
    if values.get("SLURM_STEP_NUM_TASKS", nodes) != nodes and "NNODES" not in values:
        raise UserError("run_train.sh starts all of a node's ranks itself: give srun --ntasks-per-node=1")
    defaults = {"NNODES": nodes}
    if names := first_of("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"):
        host = re.sub(r"\[(\w+)[^]]*]", r"\1", names).partition(",")[0]  # gpu[07-09,12],x -> gpu07
        # Jobs that share a node get different ports, below the ephemeral range.
        port = 20000 + (_count(values, "SLURM_JOB_ID", least=0) or 0) % 10000
        defaults["RDZV_ENDPOINT"] = f"{host}:{port}"
    return defaults


def _count(values: Mapping[str, str], name: str, least: int) -> int | None:
    """The variable `name` as a whole number of at least `least`, or None if it is not set."""
    if name not in values:
        return None
    if not values[name].isdecimal() or int(values[name]) < least:
        raise UserError(f"{name}={values[name]}: it should be a whole number, {least} or more")
    return int(values[name])


def _node_range(text: str) -> tuple[int, int]:
    """Parse NNODES into the fewest and the most nodes: "2" is (2, 2), and "1:4" is (1, 4)."""
    if match := re.fullmatch(r"(\d+)(?::(\d+))?", text):
        fewest = int(match[1])
        most = int(match[2] or fewest)
        if 1 <= fewest <= most:
            return fewest, most
    raise UserError(f"NNODES={text}: it should be a number of nodes, or the fewest and most, as in 1:4")


def _endpoint(text: str) -> tuple[str, int]:
    """Parse RDZV_ENDPOINT into a host and a port. The port may be left out."""
    mistake = UserError(f"RDZV_ENDPOINT={text}: it should be host:port, as in node1:{DEFAULT_PORT}")
    try:
        address = urlsplit(f"//{text}")
        host = address.hostname
        port = address.port  # raises if it is no number
    except ValueError:
        raise mistake from None
    if not host or port == 0 or address.path:
        raise mistake
    return host, port or DEFAULT_PORT
