"""`Recipe(compile=True)`. Most tests trace with torch's compiler but skip its slow C++ stage."""

import contextlib
import dataclasses
import json
import math
import random
import re
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.jobs import Stop, assert_same_bits, fit, loader, loss, mlp, noisy_net, samples, stop_at
from support.ranks import on_ranks
from support.recorder import Recorder
from torch import nn

import thalweg as tw
from thalweg.core import torch_compat
from thalweg.core.fingerprint import fingerprint
from thalweg.engine import queued
from thalweg.engine.compiled import graphed

TESTS = str(Path(__file__).parents[1])
COMPILED = tw.Recipe(epochs=2, lr=0.05, compile=True)
EAGER = dataclasses.replace(COMPILED, compile=False)


@pytest.fixture
def runs(monkeypatch):
    """Run traced graphs with eager kernels, and return a mock that is called at each run."""
    ran = mock.Mock()

    def compile_graph(graph, inputs):
        return lambda *inputs: (ran(), graph(*inputs))[1]

    monkeypatch.setattr(torch_compat, "inductor", compile_graph)
    return ran


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = noisy_net()

    def forward(self, x, y):
        return {"loss": F.cross_entropy(self.net(x), y)}


@pytest.mark.parametrize(
    ("model", "objective", "collate"),
    [
        (noisy_net, loss, None),
        (noisy_net, "softmax_cross_entropy", None),
        (
            Classifier,
            None,
            lambda rows: dict(zip("xy", torch.utils.data.default_collate(rows), strict=True)),
        ),
    ],
    ids=["function", "name", "model"],
)
def test_each_form_of_loss_is_compiled_for_training_alone(runs, model, objective, collate):
    job = model, objective, loader(collate_fn=collate)
    compiled = fit(*job, COMPILED, root="compiled", val=job[2])
    assert runs.call_count == compiled.steps_trained == 10
    assert_same_bits(compiled.model, fit(*job, EAGER).model)


def test_a_shorter_last_batch_runs_in_eager_mode_with_one_notice(runs, capsys):
    run = fit(train=loader(43), recipe=COMPILED, root="compiled")
    assert capsys.readouterr().err.count("float32[3, 6]") == 1
    assert (runs.call_count, run.exact) == (10, True)
    assert_same_bits(run.model, fit(train=loader(43), recipe=EAGER).model)


def test_a_run_that_resumes_at_a_shorter_batch_compiles_the_same_steps(runs):
    with pytest.raises(Stop):
        fit(train=loader(43), recipe=COMPILED, checkpoint_every=5, hooks=[stop_at(6)])
    assert fit(train=loader(43), recipe=COMPILED).steps_trained == 7
    assert runs.call_count == 10


def test_an_own_loop_that_resumes_at_a_shorter_batch_compiles_the_same_steps(runs):
    first, second = (tw.Engine(mlp, loss, COMPILED) for _ in range(2))
    first.step(samples(8))
    second.load_state_dict(first.state_dict())
    second.step(samples(3))
    assert runs.call_count == 1
    second.step(samples(8))
    assert runs.call_count == 2


def test_a_graph_break_is_named_and_gives_the_eager_result(runs, capsys):
    def branching(model, batch):
        value = loss(model, batch)["loss"]
        return value * 2 if value > 1 else value

    run = fit(noisy_net, branching, recipe=COMPILED, root="compiled")
    assert capsys.readouterr().err.count("graph break: Data-dependent branching") == 1
    assert (runs.call_count, run.exact) == (0, True)
    assert_same_bits(run.model, fit(noisy_net, branching, recipe=EAGER).model)


def test_a_branch_on_a_number_that_was_read_from_a_tensor_is_a_graph_break(runs, capsys):
    def branching(model, batch):
        return loss(model, batch)["loss"] * (2 if batch[1][0].item() % 2 else 1)

    run = fit(mlp, branching, recipe=COMPILED, root="compiled")
    assert capsys.readouterr().err.count("graph break") == 1
    assert_same_bits(run.model, fit(mlp, branching, recipe=EAGER).model)


@pytest.mark.parametrize("stream", [random, np.random], ids=["python", "numpy"])
def test_a_loss_that_draws_from_another_stream_keeps_its_draws(runs, capsys, stream):
    def jittered(model, batch):
        return loss(model, batch)["loss"] * stream.uniform(1, 2)

    run = fit(mlp, jittered, recipe=COMPILED, root="compiled")
    assert re.search("falls back to eager mode.*random", capsys.readouterr().err)
    assert_same_bits(run.model, fit(mlp, jittered, recipe=EAGER).model)


def test_metrics_stay_out_of_the_compiled_backward_pass(monkeypatch):
    def with_metrics(model, batch):
        value = loss(model[0], batch)["loss"]
        return {"loss": value, "infinite": (value + 100).exp(), "other": model[1](batch[0]).mean()}

    monkeypatch.setattr(torch_compat, "inductor", torch._dynamo.lookup_backend("aot_eager"))
    job = lambda: nn.ModuleList([mlp(), mlp()]), with_metrics, None
    run = fit(*job, COMPILED, root="compiled")
    assert not run.history["skipped"].any()
    assert_same_bits(run.model, fit(*job, EAGER).model)


def test_a_hook_that_is_added_later_is_called(runs):
    engine = tw.Engine(mlp, loss, COMPILED)
    engine.step(samples(8))
    engine.model[2].register_forward_hook(lambda layer, inputs, output: output * 0)
    assert engine.step(samples(8)).loss == pytest.approx(math.log(3))
    assert runs.call_count == 2


def test_a_hugging_face_model_is_compiled_whole(runs):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    batch = dict.fromkeys(["input_ids", "labels"], torch.arange(8).reshape(2, 4))
    results = []
    for recipe in (COMPILED, EAGER):
        torch.manual_seed(0)
        results.append(tw.Engine(GPT2LMHeadModel(config), None, recipe).step(batch))
    assert (results[0], runs.call_count) == (results[1], 1)


def test_a_layer_that_is_unfrozen_after_compiling_trains(runs):
    def trained(recipe):
        late = dataclasses.replace(recipe, groups=[tw.Group("0.*", start=4)])
        return fit(mlp, recipe=late, root=str(recipe.compile)).model

    assert_same_bits(trained(COMPILED), trained(EAGER))
    assert runs.call_count >= 10


def scaled_cross_entropy(model, batch):
    total = F.cross_entropy(model(batch[0]), batch[2], None, None, 1)
    total *= 3
    return (1 - total + 2 * model(batch[0]).mean()) / 2


@pytest.mark.parametrize(
    "objective",
    [
        scaled_cross_entropy,
        lambda m, b: nn.CrossEntropyLoss(ignore_index=1)(m(b[0]), b[2]),
        lambda m, b: {"loss": -(m(b[0])[:, 0] * b[2]).sum().float() / b[2].sum()},
        lambda m, b: torch.mean(m(b[0]) ** 2) + sum(p.square().sum() for p in m.parameters()),
    ],
)
def test_a_weight_is_observed_within_the_compiled_loss(runs, objective):
    edges = torch.zeros(2, 5, dtype=torch.int64)
    graphs = [(x, edges, y) for x, y in (samples(8, seed) for seed in range(3))]
    recipes = [
        dataclasses.replace(r, accumulate=3, epochs=None, steps=2) for r in (COMPILED, EAGER)
    ]
    compiled, eager = (tw.Engine(mlp, objective, recipe) for recipe in recipes)
    assert [compiled.step(*graphs) for _ in range(2)] == [eager.step(*graphs) for _ in range(2)]
    assert runs.call_count == 6


@pytest.mark.parametrize(
    ("stances", "exact"),
    [
        (("force_eager", "default"), False),
        (("default", "force_eager"), False),
        (("force_eager", "force_eager"), True),
    ],
)
def test_a_run_that_compiles_in_only_one_of_its_starts_is_not_exact(runs, stances, exact):
    with torch.compiler.set_stance(stances[0]), pytest.raises(Stop):
        fit(recipe=COMPILED, checkpoint_every=2, hooks=[stop_at(5)])
    with torch.compiler.set_stance(stances[1]):
        assert fit(recipe=COMPILED).exact == exact


def test_a_compiler_that_is_switched_off_is_named(runs, capsys):
    with torch.compiler.set_stance("force_eager"):
        run = fit(noisy_net, recipe=COMPILED, root="compiled")
    assert "torch.compile is switched off" in capsys.readouterr().err
    assert_same_bits(run.model, fit(noisy_net, recipe=EAGER).model)


class Annealing(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


def test_a_model_that_keeps_needing_new_kernels_falls_back_and_is_not_exact(runs, capsys):
    job = lambda: Annealing(6, 3), loss, loader(56)
    run = fit(*job, COMPILED, root="compiled")
    assert "falls back to eager mode" in capsys.readouterr().err
    assert 0 < runs.call_count < 14
    assert not run.exact
    assert_same_bits(run.model, fit(*job, EAGER).model)


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        ({"precision": tw.amp.Precision("O2", "bfloat16")}, "a precision level"),
        ({"scaler": "group", "scaler_args": {"groups": ["0", "2"]}}, "the group scaler"),
        ({"boost": tw.boost.Boost(grad_freeze=tw.boost.Freeze(plans=1))}, "grad_freeze"),
        (
            {"optimizer": "dpsgd", "optimizer_args": {"l2_norm_clip": 1, "noise_multiplier": 1}},
            "dpsgd",
        ),
    ],
)
def test_a_setting_that_cannot_be_compiled_is_named(runs, capsys, setting, name):
    assert fit(recipe=dataclasses.replace(COMPILED, **setting)).steps_trained == 10
    assert f"does not work with {name}" in capsys.readouterr().err
    assert runs.call_count == 0


def test_the_users_own_error_is_raised_as_it_is(runs):
    engine = tw.Engine(mlp, loss, COMPILED)
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes cannot be multiplied"):
        engine.step((torch.ones(8, 5), samples(8)[1]))


def test_a_bad_step_leaves_no_trace_and_names_its_layer(runs):
    engine = tw.Engine(noisy_net, loss, COMPILED)
    result = engine.step((samples(8)[0] * 1e25, samples(8)[1]))
    assert (result.skipped, result.culprit, runs.call_count) == (True, "1", 1)
    assert_same_bits(engine.model, tw.Engine(noisy_net, loss, EAGER).model)


def test_compiling_is_no_part_of_the_job_and_a_change_is_announced(runs, capsys):
    assert fingerprint(COMPILED, "recipe").digest == fingerprint(EAGER, "recipe").digest
    with pytest.raises(Stop):
        fit(recipe=EAGER, checkpoint_every=2, hooks=[stop_at(5)])
    run = fit(recipe=COMPILED)
    assert (run.steps_trained, run.recipe["compile"]) == (6, True)
    assert "and compile=True, so the bits may differ" in capsys.readouterr().err
    assert fit(recipe=EAGER).steps_trained == 0
    assert "It was trained with compile=True" in capsys.readouterr().err


def test_two_ranks_compile():
    def train():
        with mock.patch.object(torch_compat, "inductor", side_effect=lambda g, _: g) as compiles:
            compiled = fit(noisy_net, recipe=COMPILED, root="compiled")
        assert_same_bits(compiled.model, fit(noisy_net, recipe=EAGER).model)
        return compiles.call_count

    assert on_ranks(2, train) == [1, 1]


SCRIPT = """
import json, os, signal, sys, torch
from support.jobs import fit, loader, noisy_net
import thalweg as tw

root, kill_at, compile = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "compiled"
kill = lambda result: result.step == kill_at and os.kill(os.getpid(), signal.SIGKILL)
recipe = tw.Recipe(epochs=3, optimizer="sgd", lr=0.1, clip=1.0, compile=compile)
run = fit(noisy_net, train=loader(43), recipe=recipe, root=root, checkpoint_every=1, hooks=[kill])
print(json.dumps([run.steps_trained, [p.flatten().tolist() for p in run.model.parameters()]]))
"""


@pytest.mark.slow
def test_inductor_resumes_with_the_same_bits_and_without_a_compiler_falls_back(script, tmp_path):
    train = script(SCRIPT)

    def trained(*arguments, run=train.run, **environment):
        ended = run(*arguments, **environment)
        steps, weights = json.loads(ended.out)
        return steps, [*map(torch.tensor, weights)], ended.err

    _, eager, _ = trained("eager", 0, "eager")
    _, unbroken, notices = trained("unbroken", 0, "compiled")
    assert "falls back" not in notices
    torch.testing.assert_close(unbroken, eager)
    train.run("killed", 7, "compiled", code=-signal.SIGKILL)
    steps, resumed, _ = trained("killed", 0, "compiled")
    assert steps < 18
    assert_same_bits(resumed, unbroken)

    bare = {"CXX": "absent", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "PYTHONPATH": TESTS}
    _, fallen_back, notices = trained(
        "bare", 0, "compiled", run=train.run_in_new_interpreter, **bare
    )
    assert "No working C++ compiler" in notices
    assert_same_bits(fallen_back, eager)


@pytest.fixture
def graphs(runs, monkeypatch):
    """Have the CPU capture and replay steps, and run ahead, as a GPU does."""
    monkeypatch.setitem(graphed.RECORDERS, "cpu", Recorder)
    monkeypatch.setitem(queued.LOOKAHEAD, "cpu", 2)
    monkeypatch.setattr(Recorder, "captures", 0)
    monkeypatch.setattr(Recorder, "replays", 0)
    return Recorder


def with_and_without_replays(monkeypatch, train):
    replayed = train("replayed")
    monkeypatch.setattr(graphed, "_WARM_UPS", math.inf)
    assert_same_bits(replayed, train("run"))


@pytest.mark.parametrize(
    ("settings", "captures"),
    [
        ({"schedule": "warmup_cosine", "clip": 0.5}, 1),
        ({"optimizer": "sgd", "optimizer_args": {"momentum": 0.9}, "accumulate": 2}, 1),
        ({"scaler": "dynamic", "scaler_args": {"scale": 100, "window": 8}}, 3),
    ],
    ids=["adamw", "accumulation", "scale"],
)
def test_replays_have_the_bits_of_steps_that_are_run(graphs, monkeypatch, settings, captures):
    def train(root):
        data = loader(123)
        data.dataset.tensors[0][100] = math.nan
        run = fit(noisy_net, loss, data, dataclasses.replace(COMPILED, **settings), root=root)
        assert set(run.history["culprit"][run.history["skipped"]]) == {"0"}
        return run.model.state_dict(), torch.tensor(run.history["train/loss"])

    with_and_without_replays(monkeypatch, train)
    assert graphs.captures >= captures
    assert graphs.replays >= 8


@pytest.mark.parametrize(
    "change",
    [
        lambda engine: setattr(engine.model[3], "p", 0.8),
        lambda engine: engine.model.eval(),
        lambda engine: engine.model[0].requires_grad_(False),
        lambda engine: engine.optimizer.param_groups[0].update(weight_decay=0.9),
        lambda engine: engine.load_state_dict(engine.state_dict()),
        lambda engine: setattr(engine.model[1], "running_mean", torch.ones(12)),
    ],
    ids=["attribute", "mode", "frozen", "optimizer", "loaded", "buffer"],
)
def test_a_change_between_steps_is_never_replayed_over(graphs, monkeypatch, change):
    def train(_):
        torch.manual_seed(0)
        engine = tw.Engine(noisy_net, loss, COMPILED)
        for step in range(14):
            if step == 7:
                change(engine)
            engine.step(samples(8, step))
        return engine.model.state_dict(), engine.state_dict()["optimizer"]

    with_and_without_replays(monkeypatch, train)
    assert graphs.captures == 2


def hooked():
    model = mlp()
    model[0].weight.register_hook(torch.sign)
    return model


def reading(model, batch):
    return loss(model, batch)["loss"] * batch[0].max().item()


@pytest.mark.parametrize(
    ("model", "objective", "settings", "reason"),
    [
        (hooked, loss, {}, "hooks on gradients"),
        (mlp, reading, {}, "its capture failed"),
        (mlp, loss, {"optimizer": "lamb"}, "a fused optimizer"),
    ],
)
def test_a_step_that_cannot_be_replayed_says_why(
    graphs, monkeypatch, capsys, model, objective, settings, reason
):
    recipe = dataclasses.replace(COMPILED, **settings)
    with_and_without_replays(
        monkeypatch, lambda root: fit(model, objective, None, recipe, root=root).model
    )
    assert reason in capsys.readouterr().err
    assert graphs.replays == 0


def test_a_capture_that_draws_on_the_host_is_dropped_and_takes_no_numbers(
    graphs, monkeypatch, capsys
):
    # Without this fork, dropout moves the host's stream, as a draw on the host does under CUDA.
    monkeypatch.setattr(torch.random, "fork_rng", contextlib.nullcontext)
    with_and_without_replays(
        monkeypatch, lambda root: fit(noisy_net, recipe=COMPILED, root=root).model
    )
    assert "draws random numbers on the host" in capsys.readouterr().err
    assert (graphs.captures, graphs.replays) == (1, 0)
