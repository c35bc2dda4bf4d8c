import multiprocessing
import os
import re
import sys

import pytest
import torch
from hypothesis import settings
from support.processes import Script

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["WANDB_MODE"] = "offline"
os.environ["MPLBACKEND"] = "agg"
# Read at a process's first matrix product on CUDA, which may be in a test's own loop.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
# The suite runs on two workers, and bits are compared between processes.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# The default before Python 3.14. Workers that start otherwise cannot import a test's own classes.
multiprocessing.set_start_method("fork", force=True)

# These import PyTorch Geometric, which needs TorchScript.
collect_ignore = (
    [] if hasattr(torch.jit, "script") else ["data/test_geometric.py", "support/graphs.py"]
)

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded_in_an_empty_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_figure_left_open():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture
def script(tmp_path):
    """Write a user's script, to be run in processes of its own."""

    def write(source, name="train.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
        return Script(tmp_path / name)

    return write


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cuda", "cpu"],
        help="cuda: fail without a card, rather than skip. cpu: run tests/gpu on tiny models.",
    )
    parser.addoption(
        "--earlier-python",
        type=os.path.abspath,
        help="an interpreter with the same libraries, under which runs are started and killed",
    )


def pytest_configure(config):
    if config.getoption("device") == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError(
            f"torch {torch.__version__} finds no CUDA device, so the GPU tests cannot run. "
            "To try their logic without one, use `make gpu-test DEVICE=cpu`."
        )


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("many_cases"):
            if item.function in seen:
                item.add_marker("slow")
            seen.add(item.function)


@pytest.fixture
def device(request):
    """The device of a test that is marked `gpu`, but whose logic also holds on the CPU."""
    return torch.device("cpu" if request.config.getoption("device") == "cpu" else "cuda:0")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Of the versions in `make matrix`, the lowest cannot shard, and the newest cannot script."""
    try:
        return (yield)
    except (AssertionError, AttributeError, ValueError) as error:
        if torch.__version__ < "2.13" and "shard=True needs a newer torch" in str(error):
            pytest.skip("needs a torch that can shard")
        if re.search(r"'torch\.jit' has no attribute '(script|trace)'", str(error)):
            pytest.skip("needs TorchScript, as PyTorch Geometric does too")
        raise


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    on_cpu = item.config.getoption("device") == "cpu"
    if not ("device" in item.fixturenames if on_cpu else torch.cuda.is_available()):
        pytest.skip("needs a CUDA device")
