"""Real ranks that start in an instant, as torchrun would have left them."""

import gc
import multiprocessing
import os
import pickle
import sys
import tempfile
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from support.processes import CONTEXT
from thalweg.parallel.pickling import dumps


def on_ranks(size, function, timeout=120):
    """Return what `function()` returns on each rank. What they print goes to our stderr."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "function").write_bytes(dumps(function))
        arguments = [(rank, size, folder, Path.cwd()) for rank in range(size)]
        running = [CONTEXT.Process(target=_main, args=own) for own in arguments]
        for process in running:
            process.start()
        try:
            waiting = list(running)
            while waiting and not any(process.exitcode for process in running):
                assert wait([p.sentinel for p in waiting], timeout), "the ranks did not end"
                waiting = [process for process in waiting if process.exitcode is None]
        finally:
            for process in running:
                process.kill()
                process.join()
            logs = "".join(path.read_text() for path in sorted(folder.glob("log-*")))
            sys.stderr.write(logs)
        assert not any(process.exitcode for process in running), logs
        return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(size)]


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def _main(own, size, folder, cwd):
    gc.freeze()  # a collection would copy every page that is shared with the fork server
    if hasattr(os, "SCHED_BATCH"):  # or gloo's threads take the core from those they wait for
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.dup2(os.open(folder / f"log-{own}", os.O_WRONLY | os.O_CREAT), 2)
    os.chdir(cwd)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    torch.manual_seed(own)
    warnings.simplefilter("error", UserWarning)
    for expected in ("float16 on the CPU", "This DataLoader will create"):
        warnings.filterwarnings("ignore", expected)
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=own, world_size=size)
    result = pickle.loads((folder / "function").read_bytes())()
    (folder / f"result-{own}").write_bytes(pickle.dumps(result))
    dist.barrier()
    sys.stderr.flush()
    os._exit(0)
