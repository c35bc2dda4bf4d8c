"""Thalweg works on a torch that lacks its private names."""

import ast
import builtins
import importlib
import math
import re
from pathlib import Path

import pytest
import torch
from support.jobs import Stop, assert_same_bits, fit, loader, loss, noisy_net, stop_at
from support.ranks import on_ranks
from torch import nn

import thalweg as tw
from thalweg.core import torch_compat

SOURCE = Path(tw.__file__).parent


def hide_private_names(patch):
    def public_getattr(owner, name, *default):
        is_private = name.startswith("_") or getattr(owner, "__name__", "").startswith("torch._")
        return default[0] if is_private else builtins.getattr(owner, name, *default)

    patch.setattr(torch_compat, "getattr", public_getattr, raising=False)
    for name in [*vars(torch_compat.foreach)]:
        patch.delattr(torch_compat.foreach, name)


@pytest.fixture
def with_and_without(monkeypatch):
    def both(function):
        expected = function("private")
        with monkeypatch.context() as patch:
            hide_private_names(patch)
            try:
                return function("public"), expected
            finally:
                vars(torch_compat.foreach).clear()

    return both


def test_no_other_module_names_a_private_attribute_of_torch():
    owners = torch, torch.Tensor, nn.BatchNorm1d(1), loader(), torch.optim.Adam([torch.ones(1)])
    private = {name for owner in owners for name in dir(owner) if re.match("_[a-zA-Z]", name)}
    found = set()
    for path in set(SOURCE.rglob("*.py")) - {Path(torch_compat.__file__)}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                found |= {(path.name, node.attr)} if node.attr in private else set()
            elif isinstance(node, ast.Import | ast.ImportFrom):
                words = ast.unparse(node)
                found |= {(path.name, words)} if re.search(r"\btorch\b.*[ .]_", words) else set()
    assert found == set()


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "settings",
    [
        {"clip": 0.5, "accumulate": 2},
        {"optimizer": "lamb", "clip": tw.Clip(0.01, by="value")},
        {"optimizer": "yogi", "precision": "O2", "scaler": "static"},
        {"compile": True},
    ],
    ids=["adamw", "lamb", "level", "compiled"],
)
def test_a_run_with_a_bad_step_and_a_restart_has_the_same_result(with_and_without, settings):
    def train(root):
        data, recipe = loader(), tw.Recipe(steps=6, **settings)
        data.dataset.tensors[0][9] = math.nan
        if settings.get("compile") and root == "private":
            recipe = tw.Recipe(steps=6)  # the fallback runs the traced graph with eager kernels
        with pytest.raises(Stop):
            fit(noisy_net, loss, data, recipe, root=root, checkpoint_every=1, hooks=[stop_at(4)])
        return fit(noisy_net, loss, data, recipe, root=root).model

    assert_same_bits(*with_and_without(train))


def test_ranks_get_past_a_bad_step():
    def train():
        data = loader()
        data.dataset.tensors[0][9] = math.nan
        expected = fit(noisy_net, train=data, root="private").model
        hide_private_names(pytest.MonkeyPatch())
        assert_same_bits(fit(noisy_net, train=data, root="public").model, expected)

    on_ranks(2, train)


def test_a_landscape_and_the_curvature_are_the_same(with_and_without):
    model = fit(noisy_net).model

    def measure(_):
        values = tw.landscape(model, loss, loader(), size=5, progress=False).loss
        return torch.as_tensor(values), torch.as_tensor(
            tw.sharpness(model, loss, loader()).eigenvalues
        )

    torch.testing.assert_close(*with_and_without(measure), rtol=1e-4, atol=0)


def test_ranks_share_a_store_and_count_collectives_or_do_without_the_count():
    def work():
        rank, before = torch.distributed.get_rank(), torch_compat.collectives_entered()
        torch.distributed.barrier()
        found = [torch_compat.collectives_entered() - before]
        with pytest.MonkeyPatch.context() as patch:
            for name in ("private", "public"):
                torch_compat.default_store().set(f"{name}/{rank}", name)
                found.append(torch_compat.default_store().get(f"{name}/{1 - rank}"))
                hide_private_names(patch)
            found.append(torch_compat.collectives_entered())
        torch.distributed.barrier()
        return found

    assert on_ranks(2, work) == [[1, b"private", b"public", 0]] * 2


@pytest.mark.parametrize(("module", "name"), torch_compat.COMPILER_CALLS)
def test_the_functions_that_show_a_compilation_exist(module, name):
    pytest.importorskip(module.partition(".")[0])
    assert callable(getattr(importlib.import_module(module), name))
