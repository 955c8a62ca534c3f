"""Runs a program's ranks without torchrun, so that rank 0 has the store, as under Lightning."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack


def run_as_hosts(ranks, *arguments, seconds=600):
    """Returns each rank's exit status and output."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with ExitStack() as stack:
        started = []
        for rank in range(ranks):
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            env = os.environ | (environment(rank, ranks, port) if ranks > 1 else {})
            command = [sys.executable, *arguments]
            process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
            stack.callback(process.kill)
            started.append((process, log))
        return [(process.wait(seconds), read(log)) for process, log in started]


def environment(rank, ranks, port):
    return {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(ranks),
        "RANK": str(rank),
        "NODE_RANK": str(rank),
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    } | sharing_one_gpu(rank)


def sharing_one_gpu(rank):
    """NCCL refuses two ranks on a GPU, unless it takes them for hosts."""
    return {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_HOSTID": f"host-{rank}"}


def read(log):
    log.seek(0)
    return log.read()
