"""Joining the tasks of an `srun` as ranks, without torchrun."""

import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from thalweg.core.notices import logger

_LOOPBACK = "127.0.0.1"
_PORTS = range(15000, 29000)  # below torchrun's, and below those that Linux hands out
_STEPS_APART = 97  # so that the steps of consecutive jobs on a node get different ports
_ARRIVAL = timedelta(minutes=30)


def is_one_of_several_tasks() -> bool:
    """Tell whether `srun` has started this program several times, and nobody has given it a rank.

    `SLURM_NTASKS` would not tell, since a batch script has it too, and runs once.
    """
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
    is_decided = "RANK" in os.environ or os.environ.get("WORLD_SIZE", tasks) != tasks
    return int(tasks) > 1 and not is_decided and not _is_interactive()


def rendezvous() -> tuple[Any, int, int]:
    """Set torchrun's variables from Slurm's, and return the tasks' store, the rank and the size."""
    variables = torchrun_variables(os.environ)
    rank, size = int(variables["RANK"]), int(variables["WORLD_SIZE"])
    host, port = variables["MASTER_ADDR"], int(variables["MASTER_PORT"])
    if rank == 0:
        logger.info(
            f"srun has started {size} tasks, which join as ranks at {host}:{port}. "
            "For a job of its own in each, set WORLD_SIZE=1."
        )
    listener = _listen(host, port) if rank == 0 else None
    store = TCPStore(host, port, size, rank == 0, _ARRIVAL, master_listen_fd=listener)
    os.environ.update(variables)
    return PrefixStore("/".join(map(str, _job_and_step(os.environ))), store), rank, size


def torchrun_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return what torchrun would have set in a task's environment. The user's own choices stay."""
    job, step = _job_and_step(environment)
    host = environment.get("MASTER_ADDR")
    variables = {
        "RANK": environment["SLURM_PROCID"],
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "WORLD_SIZE": environment["SLURM_STEP_NUM_TASKS"],
        "MASTER_PORT": str(_PORTS[(job * _STEPS_APART + step) % len(_PORTS)]),
    }
    if environment.get("SLURM_STEP_NUM_NODES") == "1":
        variables |= {"MASTER_ADDR": _LOOPBACK, "GLOO_SOCKET_IFNAME": "lo"}
    elif not host:
        variables["MASTER_ADDR"] = _first_host(environment["SLURM_STEP_NODELIST"])
    if counts := environment.get("SLURM_STEP_TASKS_PER_NODE"):
        node = int(environment.get("SLURM_NODEID", "0"))
        variables["LOCAL_WORLD_SIZE"] = _tasks_per_node(counts)[node]
    chosen = ("MASTER_ADDR", "MASTER_PORT", "GLOO_SOCKET_IFNAME")
    return variables | {name: environment[name] for name in chosen if name in environment}


def _is_interactive() -> bool:
    """Tell whether this comes from the shell of an `srun --pty`, whose other tasks have ended.

    All that the shell starts inherits its variables: a further `srun`, and an `sbatch` too. Only
    the tasks of the former read from a pipe.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    with suppress(KeyError, OSError):
        return not Path(f"/proc/{os.environ['SLURM_TASK_PID']}/fd/0").is_fifo()
    return True


def _listen(host: str, port: int) -> int:
    """Return a socket for the store, which by itself would listen on every address."""
    is_dual = host != _LOOPBACK and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual else socket.AF_INET
    address = (host if host == _LOOPBACK else "", port)
    try:
        return socket.create_server(address, family=family, dualstack_ipv6=is_dual).detach()
    except OSError as error:
        raise OSError(
            f"The tasks of srun cannot meet at port {port}: {error.strerror}. "
            "Set MASTER_PORT to a free one."
        ) from None


def _job_and_step(environment: Mapping[str, str]) -> tuple[int, int]:
    return int(environment["SLURM_JOB_ID"]), int(environment.get("SLURM_STEP_ID", "0"))


def _first_host(hosts: str) -> str:
    """Return "gpu03" for "gpu[03-05,09],cpu1"."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", hosts).split(",")[0]


def _tasks_per_node(counts: str) -> list[str]:
    """Return ["2", "2", "1"] for "2(x2),1"."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [tasks for tasks, nodes in groups for _ in range(int(nodes or 1))]
