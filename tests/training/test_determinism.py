import json
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.jobs import Stop, assert_same_bits, fit, loader, mlp, noisy_net, stop_at
from support.ranks import on_ranks, rank
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thalweg as tw
from thalweg.engine import determinism

WARN, STRICT = 1, 2


class Scatters(torch.autograd.Function):
    """The identity. Its backward pass uses `put_`, which has no deterministic form on the CPU."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return torch.zeros_like(grad).put_(torch.arange(grad.numel()), grad)


def doubling(model, batch):
    return F.cross_entropy(model(batch[0].mul_(2)), batch[1])


def scattering(model, batch):
    return Scatters.apply(doubling(model, batch))


def unpooling_the_last_batch(model, batch):
    if len(batch[0]) < 4:
        F.max_unpool1d(*F.max_pool1d(batch[0], 2, return_indices=True), 2)
    return scattering(model, batch)


def causes(run):
    return json.loads((run.path / "run.json").read_text())["nondeterministic"]


def modes_seen(**options):
    """Torch's mode in the last step's passes, in a hook, and in validation."""
    seen = {}

    def note(place):
        seen[place] = torch.get_deterministic_debug_mode()

    class Noting(nn.Linear):
        def forward(self, x):
            note("forward" if self.training else "validation")
            output = super().forward(x)
            if output.requires_grad:
                output.register_hook(lambda grad: note("backward"))
            return output

    run = fit(Noting(6, 3), val=loader(), hooks=[lambda result: note("hook")], **options)
    return seen, run


@pytest.mark.parametrize("optimizer", ["adamw", "lamb", torch.optim.LBFGS])
def test_the_passes_are_strict_and_the_rest_only_warns(optimizer):
    seen, run = modes_seen(recipe=tw.Recipe(steps=2, optimizer=optimizer))
    assert seen == {"forward": STRICT, "backward": STRICT, "hook": WARN, "validation": WARN}
    assert run.exact


def test_the_switch_leaves_torch_alone_and_marks_the_run(capsys):
    seen, run = modes_seen(deterministic=False)
    assert set(seen.values()) == {0}
    assert (run.exact, causes(run)) == (False, ["deterministic=False"])
    assert "not exact" in capsys.readouterr().err


def test_the_switch_is_no_part_of_the_job_and_its_mark_stays():
    with pytest.raises(Stop):
        fit(deterministic=False, checkpoint_every=2, hooks=[stop_at(5)])
    run = fit()
    assert (run.steps_trained, run.exact) == (6, False)


def test_the_switch_must_be_a_bool():
    with pytest.raises(TypeError, match="deterministic"):
        fit(deterministic="no")


def test_an_operation_without_a_deterministic_form_is_named_once_and_changes_nothing(capsys):
    filters = list(warnings.filters)
    run = fit(noisy_net, scattering)
    assert capsys.readouterr().err.count("put_") == 1
    assert (tw.Run.open(run.path).exact, causes(run)) == (False, ["put_"])
    assert_same_bits(run.model, fit(noisy_net, doubling).model)
    assert warnings.filters == filters


def test_later_operations_are_named_too():
    run = fit(mlp, unpooling_the_last_batch, loader(43))
    assert causes(run) == ["put_", "max_unpooling2d_forward_out"]


def test_a_strict_mode_that_the_user_has_set_is_not_relaxed():
    torch.set_deterministic_debug_mode(STRICT)
    try:
        with pytest.raises(RuntimeError, match="put_ does not have a deterministic"):
            fit(mlp, scattering)
    finally:
        torch.set_deterministic_debug_mode(0)


def scattering_the_last_batch(model, batch):
    return (scattering if len(batch[0]) < 4 and rank() == ranks() - 1 else doubling)(model, batch)


def ranks():
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def strict_ranks(as_on_a_gpu=True):
    lenient = set() if as_on_a_gpu else determinism.SAME_KERNELS_IN_STRICT_MODE
    return mock.patch.object(determinism, "SAME_KERNELS_IN_STRICT_MODE", lenient)


@pytest.mark.parametrize("size", [1, 2])
def test_an_operation_that_one_rank_meets_late_is_named_and_changes_nothing(size):
    def train():
        runs = [fit(mlp, own, loader(43)) for own in (scattering_the_last_batch, doubling)]
        assert_same_bits(runs[0].model, runs[1].model)
        return [causes(run) for run in runs]

    assert on_ranks(size, train) == [[["put_"], []]] * size


@pytest.mark.many_cases
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("shard", [False, True])
def test_ranks_relax_together(shard, as_on_a_gpu):
    def train():
        with strict_ranks(as_on_a_gpu):
            runs = [fit(mlp, own, shard=shard) for own in (scattering, doubling)]
        assert_same_bits(runs[0].model, runs[1].model)
        return [causes(run) for run in runs]

    assert on_ranks(2, train) == [[["put_"], []]] * 2


def test_strict_ranks_try_a_static_graph_without_a_trace():
    def train(strict):
        torch.manual_seed(0)
        model = DistributedDataParallel(mlp(), static_graph=True)
        with strict_ranks(strict):
            assert causes(fit(model, scattering, root=str(strict))) == ["put_"]
        return model.state_dict()

    assert_same_bits(*on_ranks(2, lambda: (train(True), train(False)))[0])


def test_strict_ranks_that_meet_such_an_operation_late_are_told_the_way_on():
    def late(model, batch):
        return (scattering if len(batch[0]) < 4 else doubling)(model, batch)

    def train():
        way_on = r"put_ has no deterministic.*deterministic=False"
        with strict_ranks(), pytest.raises(RuntimeError, match=way_on):
            fit(mlp, late, loader(44))

    assert on_ranks(2, train) == [None] * 2


def test_a_model_that_the_user_compiles_gets_a_deterministic_inductor():
    from torch._inductor import config

    seen = []
    fit(hooks=[lambda result: seen.append(config.deterministic)])
    assert (set(seen), config.deterministic) == ({True}, False)
