import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from gpu_models import FULL
from safetensors.torch import load_file
from support.gpu import PRECISIONS, SMALL, eager_and_compiled
from support.jobs import assert_same_bits, only_run
from support.processes import SCRIPTS, Script

from thalweg.runs.record import Record

pytestmark = pytest.mark.gpu


def kill_and_resume(device, name, *, small=True, missing=0, **recipe):
    """Return a run that was killed and resumed, and an unbroken one.

    Args:
        missing: Samples that each epoch's last batch lacks.
    """
    case = {"device": str(device), "name": name, "small": small, "missing": missing}
    for start, code in ("first", -signal.SIGKILL), ("second", 0):
        # CUDA does not survive a fork. Each start compiles anew, as on another node of a cluster.
        ended = Script(SCRIPTS / "killed_on_device.py").run_in_new_interpreter(
            json.dumps(case | {"recipe": recipe}),
            code=code,
            PYTHONPATH=os.pathsep.join(sys.path),
            TORCHINDUCTOR_CACHE_DIR=str(Path(start, "inductor").absolute()),
            TRITON_CACHE_DIR=str(Path(start, "triton").absolute()),
            TORCHINDUCTOR_COMPILE_THREADS="2",
        )
    assert 0 < int(ended.out) <= 11  # of 20
    return only_run("killed"), only_run("unbroken")


def assert_same_run(resumed, unbroken):
    assert unbroken.history["skipped"].mean() < 0.5
    for name in ("train/loss", "grad_norm", "lr", "skipped"):
        np.testing.assert_array_equal(resumed.history[name], unbroken.history[name])
    assert_same_bits(*(load_file(run.path / "model.safetensors") for run in (resumed, unbroken)))


@eager_and_compiled
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", SMALL)
def test_a_killed_run_ends_with_the_same_bits(device, name, precision, mode):
    assert_same_run(*kill_and_resume(device, name, precision=precision, **mode))


def test_a_compiled_run_that_resumes_at_a_shorter_batch_ends_with_the_same_bits(device):
    # The second start meets the two shapes in the other order.
    assert_same_run(*kill_and_resume(device, "convnet", missing=3, compile=True))


@pytest.mark.parametrize("name", [name for name in FULL if name not in ("segmenter", "gpt-1.3b")])
def test_a_killed_run_of_a_benchmark_model_ends_with_the_same_bits(device, name):
    assert_same_run(*kill_and_resume(device, name, small=False))


def test_a_killed_segmenter_is_exact_or_names_the_operations_that_are_not(device):
    resumed, unbroken = kill_and_resume(device, "segmenter", small=False)
    if resumed.exact:
        assert_same_run(resumed, unbroken)
    else:
        named = [set(Record.read(run.path).nondeterministic) for run in (resumed, unbroken)]
        assert named[0] == named[1] != set()
        losses = (run.history["train/loss"] for run in (resumed, unbroken))
        np.testing.assert_allclose(*losses, rtol=1e-2)
