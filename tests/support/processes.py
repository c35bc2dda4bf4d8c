"""Running scripts in real processes, forked from a server that has imported torch already."""

import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

SCRIPTS = Path(__file__).parents[1] / "scripts"

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        *("pytest", "hypothesis", "torch._dynamo", "torch.distributed.fsdp", "torchmetrics"),
        *("sklearn.metrics", "thalweg.training.fit", "thalweg.analysis.diagnose"),
        *("thalweg.reporting.report", "matplotlib.figure", "scipy.sparse.linalg", "openTSNE"),
    ]
)


@dataclass
class Ended:
    code: int
    out: str
    err: str

    def __post_init__(self):
        # Torch 2.10 prints this for each process group, and two ranks may mix their lines.
        self.out = re.sub(r"(\[Gloo\] Rank| is connected to \d+ peer ranks).*\n", "", self.out)


class Started:
    def __init__(self, path, args):
        self._logs = tempfile.TemporaryDirectory()
        arguments = (str(path), [str(arg) for arg in args], str(Path.cwd()), self._logs.name)
        self.process = CONTEXT.Process(target=_main, args=arguments)
        self.process.start()

    def err_so_far(self):
        path = Path(self._logs.name) / "2"
        return path.read_text() if path.exists() else ""

    def wait(self, timeout=120):
        self.process.join(timeout)
        if self.process.is_alive():
            self.process.kill()
            raise TimeoutError("the script did not end")
        with self._logs as folder:
            out, err = ((Path(folder) / name).read_text() for name in ("1", "2"))
        return Ended(self.process.exitcode, out, err)


@dataclass
class Script:
    path: Path

    def start(self, *args):
        return Started(self.path, args)

    def run(self, *args, code=0):
        return _checked(self.start(*args).wait(), code)

    def run_in_new_interpreter(self, *args, code=0, python=sys.executable, **env):
        """Slower, but with its own hash seed, addresses and random state."""
        command = [python, self.path, *map(str, args)]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
        return _checked(Ended(done.returncode, done.stdout, done.stderr), code)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def _checked(ended, code):
    assert ended.code == code, ended.err
    return ended


def _main(path, args, cwd, logs):
    import torch

    for descriptor in (1, 2):
        os.dup2(os.open(Path(logs) / str(descriptor), os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    torch.seed()
    sys.dont_write_bytecode = True
    sys.argv = [path, *args]
    sys.path.insert(0, str(Path(path).parent))
    runpy.run_path(path, run_name="__main__")
