"""One node's part in a job, from the rendezvous to the last rank's exit."""

import logging
import os
import sys
import tempfile
from datetime import timedelta

import torch
from torch.distributed import DistError
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousTimeoutError

from torchft.cli.failure import LAUNCHER_PID
from torchft.cli.launcher.agent import Agent, worker_spec
from torchft.cli.launcher.job import Job
from torchft.cli.launcher.rendezvous import LOOPBACK, open_rendezvous
from torchft.cli.launcher.stop import StopRequest
from torchft.config import Config
from torchft.errors import TrainingError, UserError
from torchft.parallel.layout import check_layout

logger = logging.getLogger(__name__)


def run_node(job: Job, config: Config, arguments: list[str], stop: StopRequest) -> None:
    """Raises JobEnded, or an error of the launch itself."""
    ranks = _ranks_here(job)
    _check_layouts(job, ranks, config.parallel.replicate)
    _set_environment(job, ranks)
    logging.getLogger("torch.distributed.elastic").addHandler(logging.NullHandler())
    nodes = f"{job.min_nodes} nodes" if job.min_nodes > 1 else "the nodes"
    if job.max_nodes > 1:
        logger.info("waiting for %s to meet at %s:%s", nodes, job.host, job.port)
    try:
        rendezvous = open_rendezvous(job, timedelta(seconds=config.parallel.timeout_seconds))
        with tempfile.TemporaryDirectory(prefix="torchft-") as scratch:
            Agent(worker_spec(job, ranks, rendezvous, arguments), scratch, job, config, stop).run()
    except RendezvousTimeoutError:
        raise TrainingError(
            f"fewer than {nodes} came to {job.host}:{job.port}. Start the same command on each, "
            "with the same NNODES and RDZV_ENDPOINT (under Slurm: with srun)"
        ) from None
    except (RendezvousError, DistError) as error:
        raise TrainingError(f"lost contact with the job at {job.host}:{job.port}") from error
    except SignalException:
        raise TrainingError("ended by SIGQUIT") from None


def _ranks_here(job: Job) -> int:
    gpus = torch.cuda.device_count()
    if gpus and job.ranks_here and job.ranks_here > gpus:
        raise UserError(f"NPROC={job.ranks_here}, but this node has {gpus} visible GPUs")
    return job.ranks_here or gpus or 1


def _check_layouts(job: Job, ranks: int, replicate: int) -> None:
    if job.max_nodes == 1:
        check_layout(ranks, replicate)
    # Other nodes may have other numbers of ranks, so only the ranks themselves can refuse.
    elif job.min_nodes < job.max_nodes and ranks % replicate:
        logger.warning(
            "parallel.replicate = %s does not suit every number of nodes in NNODES: "
            "the job ends when it does not divide the ranks that are there",
            replicate,
        )


def _set_environment(job: Job, ranks: int) -> None:
    """For torchrun's agent, and for the ranks to inherit."""
    os.environ[LAUNCHER_PID] = str(os.getpid())
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGQUIT"  # the others are StopRequest's
    if ranks > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    if job.host in LOOPBACK and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
