"""Training in a process that gets SIGKILL."""

import importlib
import multiprocessing
import os
import signal

from support.processes import wait_until

from architectures.catalogue import ARCHITECTURES

CHECKPOINT_EVERY = 2


def train_until_killed(name, root, step):
    """Return the exit code of a fork that kills itself after `step`.

    The caller's process serves every architecture, so that a library is imported only once.
    """
    for module in ("torch._dynamo", "thalweg.training.fit"):
        importlib.import_module(module)
    ARCHITECTURES[name].build()
    process = multiprocessing.get_context("fork").Process(target=_train, args=(name, root, step))
    process.start()
    process.join(120)
    if process.is_alive():
        process.kill()
        raise TimeoutError(f"{name} did not reach step {step}")
    return process.exitcode


def _train(name, root, step):
    saved = (step - 1) // CHECKPOINT_EVERY * CHECKPOINT_EVERY

    def kill(result):
        if result.step == step:
            wait_until(lambda: any(root.glob(f"*/checkpoints/step-{saved:08}")))
            os.kill(os.getpid(), signal.SIGKILL)

    ARCHITECTURES[name].fit(root=root, hooks=[kill], checkpoint_every=CHECKPOINT_EVERY)
