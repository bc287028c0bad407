"""Real processes on gloo that start quickly, because they fork from a server that has imported torch."""

import gc
import multiprocessing
import os
import socket
import traceback
from multiprocessing.connection import wait

import cloudpickle

PRELOADED = ["torch._dynamo", "torchft.train.trainer"]  # what the server imports before it forks
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(PRELOADED)


def free_port():
    """Return a port on loopback that was free a moment ago."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank_main(payload, environment, folder, join, connection):
    """Be one rank: run the pickled function, and send back whether it succeeded with its result or error."""
    import torch
    import torch.distributed as dist

    gc.freeze()  # a collection would copy every page that the fork shares
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    torch.set_num_threads(1)
    try:
        if join:
            dist.init_process_group("gloo")
        function, args = cloudpickle.loads(payload)
        outcome = (True, function(*args))
        if join:
            dist.barrier()
    except BaseException:
        outcome = (False, traceback.format_exc())
    connection.send_bytes(cloudpickle.dumps(outcome))
    connection.close()
    os._exit(0)


def start_ranks(size, function, *args, join=True):
    """Start `function(*args)` with torchrun's variables. Returns each rank's process and result pipe."""
    payload, port, started = cloudpickle.dumps((function, args)), free_port(), []
    for rank in range(size):
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        reader, writer = PROCESSES.Pipe(duplex=False)
        process = PROCESSES.Process(target=_rank_main, args=(payload, environment, os.getcwd(), join, writer))
        process.start()
        writer.close()
        started.append((process, reader))
    return started


def run_ranks(size, function, *args, join=True, timeout=240):
    """Return each rank's result of `function(*args)`. With `join`, the ranks have a process group."""
    started = start_ranks(size, function, *args, join=join)
    pending, results = {reader: rank for rank, (_, reader) in enumerate(started)}, [None] * size
    try:
        while pending:
            ready = wait(list(pending), timeout)
            assert ready, f"ranks {sorted(pending.values())} hang"
            for reader in ready:
                rank = pending.pop(reader)
                succeeded, results[rank] = cloudpickle.loads(reader.recv_bytes())
                assert succeeded, f"rank {rank} failed:\n{results[rank]}"
    finally:
        for process, _ in started:
            process.kill()
            process.join()
    return results
