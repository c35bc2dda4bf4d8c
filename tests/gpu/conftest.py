import pytest
import torch


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    # Past its limit on recompilations, torch would run later tests' models eagerly.
    torch.compiler.reset()
