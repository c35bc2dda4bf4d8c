import copy
import io
import math

import pytest
import torch
import torch.nn.functional as F
from support.jobs import assert_same_bits, loader, loss, mlp, noisy_net, samples
from torch import nn

import thalweg as tw

OPTIMIZERS = [
    {"optimizer": "sgd", "optimizer_args": {"momentum": 0.9}},
    *({"optimizer": name} for name in ("adam", "adamw", "adagrad", "lamb", "noisy_sgd")),
]


def spoilt(batch, value=math.nan):
    return batch[0].index_fill(0, torch.tensor(0), value), batch[1]


def test_a_step_reports_what_it_did():
    model, batch = mlp(), samples()
    expected = loss(model, batch)
    grads = torch.autograd.grad(expected["loss"], list(model.parameters()))
    result = tw.Engine(model, loss, tw.Recipe(steps=9, lr=0.3, schedule="warmup_cosine")).step(
        batch
    )
    assert (result.step, result.skipped, result.culprit, result.loss_scale) == (1, False, None, 1)
    assert result.lr == pytest.approx(0.1)
    assert result.loss == expected["loss"].item()
    assert result.metrics == pytest.approx({"accuracy": expected["accuracy"].item()})
    assert result.grad_norm == pytest.approx(torch.cat([g.flatten() for g in grads]).norm().item())


@pytest.mark.parametrize("settings", OPTIMIZERS, ids=lambda settings: settings["optimizer"])
@pytest.mark.parametrize("at", [0, 2])
def test_a_bad_step_leaves_no_trace(settings, at):
    recipe = tw.Recipe(steps=10, schedule="warmup_cosine", lr=0.1, **settings)
    clean, hit = (tw.Engine(noisy_net, loss, recipe) for _ in range(2))
    for index, batch in enumerate(loader()):
        if index == at:
            assert hit.step(spoilt(batch)).skipped
        for engine in (clean, hit):
            torch.manual_seed(index)
            assert not engine.step(batch).skipped
    assert (hit.steps, hit.updates) == (6, 5)
    assert_same_bits(hit.model, clean.model)
    assert_same_bits(hit.state_dict()["optimizer"], clean.state_dict()["optimizer"])


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(function):
    block = nn.Sequential(nn.ReLU(inplace=True), Apply(function), nn.Dropout(0.1))
    return nn.Sequential(nn.Linear(6, 6), block, nn.Linear(6, 3))


class Between(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x).log())


def masking(x):
    return x.index_fill(1, torch.tensor(0), -math.inf)


def ignoring_the_rest(model, batch):
    return loss(model, batch[:2])


def with_bad_term(model, batch):
    return loss(model, batch)["loss"] + math.inf


@pytest.mark.parametrize(
    ("model", "objective", "batch", "phase", "culprit"),
    [
        (mlp(), loss, spoilt(samples()), "input", "0"),
        (around(torch.log), loss, samples(), "forward", "1.1"),
        (around(torch.sqrt), loss, samples(), "backward", "1.1"),
        (nn.Sequential(Between(nn.Linear(6, 6), nn.Linear(6, 3))), loss, samples(), "forward", "0"),
        (
            nn.Sequential(Apply(masking), nn.Softmax(1), around(torch.log)),
            loss,
            samples(),
            "forward",
            "2.1.1",
        ),
        (
            around(torch.log),
            ignoring_the_rest,
            (*samples(), masking(torch.ones(1, 1))),
            "forward",
            "1.1",
        ),
        (mlp(), loss, (masking(samples()[0]), samples()[1]), "input", "0"),  # tanh hides it
        (mlp(), with_bad_term, samples(), "loss", None),
        (noisy_net(), loss, spoilt(samples(), 1e25), "forward", "1"),  # only its variance overflows
    ],
)
def test_a_bad_step_names_its_layer(model, objective, batch, phase, culprit):
    if phase == "backward":
        model[1][0] = Apply(lambda x: x * 0)  # a ReLU would mask the infinite slope at zero
    before = copy.deepcopy(model.state_dict())
    result = tw.Engine(model, objective, tw.Recipe(steps=1)).step(batch)
    assert (result.skipped, result.phase, result.culprit) == (True, phase, culprit)
    assert_same_bits(model, before)
    assert not any(module._forward_hooks for module in model.modules())


def test_a_bad_batch_among_several_skips_the_update_and_is_named():
    engine = tw.Engine(noisy_net, loss, tw.Recipe(steps=1, accumulate=3))
    before = copy.deepcopy(engine.model.state_dict())
    result = engine.step(samples(), spoilt(samples()), samples())
    assert (result.skipped, result.bad_batch, result.phase) == (True, 1, "input")
    assert_same_bits(engine.model, before)


def test_a_healthy_step_runs_the_model_once():
    model, calls = mlp(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    tw.Engine(model, loss, tw.Recipe(steps=1)).step(samples())
    assert len(calls) == 1


def test_endless_overflow_stops_and_names_the_layer():
    engine = tw.Engine(mlp, loss, tw.Recipe(steps=9, max_skipped=3))
    for batch in [spoilt(samples())] * 2 + [samples()] + [spoilt(samples())] * 2:
        engine.step(batch)
    with pytest.raises(FloatingPointError, match=r"3 steps in a row.*step 6.*layer '0'"):
        engine.step(spoilt(samples()))


def test_a_huge_finite_gradient_is_clipped_not_skipped():
    model = nn.Linear(4, 1, bias=False)
    before = model.weight.detach().clone()
    recipe = tw.Recipe(steps=1, optimizer="sgd", lr=1, clip=1)
    result = tw.Engine(model, lambda m, x: m(x).sum(), recipe).step(torch.full((1, 4), 1e30))
    assert (result.skipped, result.grad_norm) == (False, pytest.approx(2e30))
    torch.testing.assert_close(model.weight, before - 0.5)


@pytest.mark.parametrize(
    ("name", "skipped"), [("adamw", True), ("adafactor", True), ("sgd", False)]
)
def test_a_finite_gradient_that_would_spoil_the_optimizer_is_skipped(name, skipped):
    engine = tw.Engine(
        mlp, lambda m, b: 1e23 * loss(m, b)["loss"], tw.Recipe(steps=1, optimizer=name)
    )
    result = engine.step(samples())
    assert (result.skipped, result.culprit) == (skipped, "2" if skipped else None)
    assert tw.amp.all_finite(engine.model.parameters())
    assert engine.state_dict()["optimizer"] == {}


def by_token(model, batch):
    x, y = batch
    return {"loss": F.cross_entropy(model(x), y), "weight": (y != -100).sum()}


@pytest.mark.parametrize("tokens", [(1, 9), (9, 1, 4), (0, 3, 0), (5,)])
def test_accumulation_equals_one_large_batch(tokens):
    x, y = samples(10 * len(tokens))
    for part, count in zip(y.split(10), tokens, strict=True):
        part[count:] = -100
    recipe = tw.Recipe(steps=1, optimizer="sgd", lr=1, accumulate=3)
    whole, split = (tw.Engine(lambda: mlp().double(), by_token, recipe) for _ in range(2))
    expected = whole.step((x.double(), y))
    result = split.step(*zip(x.double().split(10), y.split(10), strict=True))
    assert (result.loss, result.grad_norm) == pytest.approx((expected.loss, expected.grad_norm))
    torch.testing.assert_close(split.model.state_dict(), whole.model.state_dict())


def test_a_step_of_no_weight_is_no_update_and_no_overflow():
    engine = tw.Engine(noisy_net, by_token, tw.Recipe(steps=2, max_skipped=1))
    before = copy.deepcopy(engine.model.state_dict())
    result = engine.step((samples(4)[0], torch.full((4,), -100)))
    assert (result.skipped, result.phase, engine.updates) == (True, None, 0)
    assert_same_bits(engine.model, before)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)]
)
def test_layers_compute_in_the_precision_asked_for(precision, dtype):
    model, seen = mlp(), []
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    tw.Engine(model, loss, tw.Recipe(steps=1, precision=precision)).step(samples())
    assert (seen, model[0].weight.dtype) == ([dtype], torch.float32)


@pytest.mark.parametrize("settings", OPTIMIZERS, ids=lambda settings: settings["optimizer"])
def test_an_own_loop_resumes_from_the_state_dict(settings):
    recipe = tw.Recipe(steps=10, schedule="warmup_cosine", **settings)
    first, file = tw.Engine(noisy_net, loss, recipe), io.BytesIO()
    for batch in loader():
        first.step(batch)
    torch.save(first.state_dict(), file)
    expected = [first.step(batch) for batch in loader()]

    second = tw.Engine(noisy_net(), loss, recipe)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert [second.step(batch) for batch in loader()] == expected
    assert_same_bits(second.model, first.model)


def test_a_parameter_as_a_metric_has_its_value_from_before_the_update():
    def objective(model, batch):
        return loss(model, batch) | {"bias": model[0].bias[0]}

    engine = tw.Engine(mlp, objective, tw.Recipe(steps=1))
    before = engine.model[0].bias[0].item()
    assert engine.step(samples()).metrics["bias"] == before != engine.model[0].bias[0].item()


def test_a_bad_first_step_leaves_no_moments_where_the_state_was_looked_at():
    fused = {"optimizer": torch.optim.SGD, "optimizer_args": {"momentum": 0.9, "fused": True}}
    engine = tw.Engine(mlp, loss, tw.Recipe(steps=1, **fused))
    states = [engine.optimizer.state[parameter] for parameter in engine.model.parameters()]
    assert engine.step((samples()[0] * math.nan, samples()[1])).skipped
    assert states == [{}] * 4


def test_an_engine_that_was_built_in_inference_mode_steps():
    model = mlp()
    with torch.inference_mode():
        engine = tw.Engine(model, loss, tw.Recipe(steps=1))
    assert not engine.step(samples()).skipped


def test_sparse_gradients_train():
    model = nn.Embedding(5, 1, sparse=True)
    before = model.weight.detach().clone()
    engine = tw.Engine(model, lambda m, b: m(b).sum(), tw.Recipe(steps=1, optimizer="sgd", lr=1))
    engine.step(torch.tensor([1, 1, 3]))
    torch.testing.assert_close((before - model.weight).flatten(), torch.tensor([0.0, 2, 0, 1, 0]))


def test_a_batch_passed_as_two_arguments_gets_the_fix():
    with pytest.raises(ValueError, match=r"step\(\(x, y\)\)"):
        tw.Engine(mlp, loss, tw.Recipe(steps=1)).step(*samples())


def test_epochs_are_refused_only_when_the_schedule_needs_a_length():
    assert tw.Engine(mlp, loss, tw.Recipe(epochs=1)).step(samples()).step == 1
    with pytest.raises(ValueError, match=r"Recipe\(steps="):
        tw.Engine(mlp, loss, tw.Recipe(epochs=1, schedule="warmup_cosine"))


TORCH_CLASSES = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and kind not in (torch.optim.Optimizer, torch.optim.SparseAdam)
]


@pytest.mark.parametrize("kind", TORCH_CLASSES, ids=lambda kind: kind.__name__)
def test_any_torch_class_steps_as_it_does_in_a_plain_loop(kind):
    model = nn.Sequential(nn.Linear(6, 5, bias=False), nn.Tanh(), nn.Linear(5, 3, bias=False))
    by_hand = copy.deepcopy(model.double())
    engine = tw.Engine(model, loss, tw.Recipe(steps=3, optimizer=kind, lr=0.05))
    optimizer = kind(by_hand.parameters(), lr=0.05)
    for batch in [(x.double(), y) for x, y in loader(24)]:

        def closure(batch=batch):
            optimizer.zero_grad()
            (value := loss(by_hand, batch)["loss"]).backward()
            return value

        optimizer.step(closure)
        engine.step(batch)
    torch.testing.assert_close(model.state_dict(), by_hand.state_dict())


def test_sparse_adam_gets_its_sparse_gradients_clipped():
    model = nn.Embedding(5, 1, sparse=True)
    recipe = tw.Recipe(steps=1, optimizer=torch.optim.SparseAdam, clip=1)
    result = tw.Engine(model, lambda m, b: m(b).sum(), recipe).step(torch.tensor([1, 1]))
    assert result.grad_norm == 2
    assert model.weight.grad.to_dense().flatten().tolist() == [0, 1, 0, 0, 0]


def test_a_line_search_that_ends_non_finite_leaves_no_trace():
    model = nn.ParameterDict({"w": torch.ones(1)})
    engine = tw.Engine(
        model,
        lambda m, b: m["w"].sqrt().sum(),
        tw.Recipe(steps=1, optimizer=torch.optim.LBFGS, lr=9),
    )
    assert engine.step(torch.ones(1)).skipped
    assert (model["w"].item(), engine.state_dict()["optimizer"], engine.updates) == (1, {}, 0)


@pytest.mark.parametrize("name", ["adam", "adamw"])
def test_the_engines_adam_has_the_bits_of_torchs_step_and_calls_its_hooks(name):
    model, calls = mlp(), []
    engine = tw.Engine(
        copy.deepcopy(model),
        loss,
        tw.Recipe(steps=4, optimizer=name, lr=0.1, weight_decay=0.2, decay_groups=False),
    )
    kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[name]
    optimizer = kind(model.parameters(), 0.1, weight_decay=0.2, fused=True)
    for step in range(4):
        if step == 3:
            engine.optimizer.register_step_post_hook(lambda *arguments: calls.append(1))
        engine.step(samples(8, step))
        optimizer.zero_grad()
        loss(model, samples(8, step))["loss"].backward()
        optimizer.step()
    assert_same_bits(engine.model, model)
    assert calls == [1]
