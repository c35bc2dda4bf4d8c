"""Several ranks against a hand-written loop, or against one device, in float64."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.jobs import Stop, fit, loader, loss, mlp, only_run, samples, stop_at
from support.ranks import on_ranks, rank
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import thalweg as tw


def wide_loader(count=23, batch_size=7, **options):
    """Batches of 7 divide among neither 2 nor 3 ranks, and the last has 2 samples."""
    x, y = samples(count)
    return DataLoader(TensorDataset(x.double(), y), batch_size, **options)


def wide_mlp():
    return mlp().double()


def result(root, model=wide_mlp, loss=loss, train=None, recipe=None, **options):
    train = wide_loader(shuffle=True) if train is None else train
    run = fit(model, loss, train, recipe, root=root, val=wide_loader(5, 4), **options)
    history = run.history
    return (
        run.model.state_dict(),
        history["train/loss"],
        history["grad_norm"],
        run.summary["val/loss"],
    )


def assert_agree(size, tolerance=1e-10, **arguments):
    alone = result("alone", **{**arguments, "shard": False})
    everyone = on_ranks(size, lambda: result("together", **arguments))
    for together in everyone:
        torch.testing.assert_close(together, alone, rtol=tolerance, atol=tolerance, equal_nan=True)
        torch.testing.assert_close(together[0], everyone[0][0], rtol=0, atol=0)


@pytest.mark.many_cases
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("size", [2, 3])
def test_ranks_match_a_hand_written_loop_on_uneven_batches(size, shard):
    torch.manual_seed(0)
    model = wide_mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0)
    for _ in range(2):
        for x, y in wide_loader(22):  # the last batch has one sample
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

    recipe = tw.Recipe(epochs=2, lr=0.05, weight_decay=0)
    for weights, *_ in on_ranks(
        size, lambda: result("runs", train=wide_loader(22), recipe=recipe, shard=shard)
    ):
        torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=1e-10)


RECIPES = {
    "accumulation": {"accumulate": 3, "clip": 0.1, "schedule": "warmup_cosine"},
    "lamb": {"optimizer": "lamb", "clip": tw.Clip(0.05, by="tensor_norm")},
    "lbfgs": {"optimizer": torch.optim.LBFGS, "optimizer_args": {"max_iter": 3}},
    "dpsgd": {"optimizer": "dpsgd", "optimizer_args": {"l2_norm_clip": 1, "noise_multiplier": 1}},
    "steering": {"keep_best": True, "early_stopping": tw.EarlyStopping(patience=1), "lr": 0.9},
}


@pytest.mark.many_cases
@pytest.mark.parametrize("name", RECIPES)
def test_three_ranks_agree_with_one(name):
    assert_agree(3, recipe=tw.Recipe(**{"epochs": 3, "lr": 0.05} | RECIPES[name]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["accumulation", "steering"])
def test_three_shards_agree_with_one_device(name):
    assert_agree(3, recipe=tw.Recipe(**{"epochs": 3, "lr": 0.05} | RECIPES[name]), shard=True)


def test_ranks_agree_while_layers_are_frozen_in_turn():
    def deep():
        return nn.Sequential(*(nn.Linear(6, 6) for _ in range(5)), nn.Linear(6, 3)).double()

    boost = tw.boost.Boost(grad_freeze=tw.boost.Freeze(plans=3))
    assert_agree(3, model=deep, recipe=tw.Recipe(epochs=3, lr=0.05, boost=boost))


class EarlyExit(nn.Sequential):
    """Only a batch that is marked gets to the layers that no plan freezes."""

    def __init__(self):
        super().__init__(*(nn.Linear(6, 6) for _ in range(4)))
        self.double()

    def forward(self, x):
        hidden = self[1](self[0](x))
        return self[3](self[2](hidden)) if (x == 77).any() else hidden


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_plan_that_leaves_any_rank_without_a_gradient_freezes_nothing_on_all(wrapped):
    def trained(marked, **settings):
        torch.manual_seed(0)
        model = EarlyExit()
        given = DistributedDataParallel(model, find_unused_parameters=True) if wrapped else model
        recipe = tw.Recipe(steps=2, accumulate=2, **settings)
        engine = tw.Engine(given, loss, recipe, distributed=True)
        for step in range(2):
            first, second = ((x.double(), y) for x, y in loader(8, 4, seed=2 * step + rank()))
            first[0][0, 0] = 77
            second[0][0, 0] = 77 if rank() in marked else 0
            engine.step(first, second)
        return model.state_dict()

    def pairs():
        boost = tw.boost.Boost(grad_freeze=tw.boost.Freeze(plans=2, p=0, order="continuous"))
        return [(trained(marked, boost=boost), trained(marked)) for marked in ([], [0], [1])]

    for frozen, plain in on_ranks(2, pairs, timeout=30)[0]:
        torch.testing.assert_close(frozen, plain, rtol=0, atol=0)


def by_tokens(model, batch):
    """Only the first class is scored, so some shares have weight 0 and a NaN loss."""
    x, y = batch
    scored = y == 0
    losses = F.cross_entropy(model(x), y, reduction="none")
    return {"loss": (losses * scored).sum() / scored.sum(), "weight": scored.sum()}


def constant_without_tokens(model, batch):
    return by_tokens(model, batch) if (batch[1] == 0).any() else {"loss": 0.0, "weight": 0}


@pytest.mark.parametrize(
    ("loss", "shard"), [(by_tokens, False), (by_tokens, True), (constant_without_tokens, False)]
)
def test_shares_count_by_the_weight_that_the_loss_gives(loss, shard):
    recipe = tw.Recipe(epochs=2, lr=0.05, accumulate=2)
    assert_agree(3, loss=loss, train=wide_loader(23, 4, shuffle=True), recipe=recipe, shard=shard)


class Branching(nn.Module):
    """Step methods on dicts, a tied layer, one that some samples use, and one that none do."""

    def __init__(self):
        super().__init__()
        self.body, self.rare, self.unused = nn.Linear(6, 3), nn.Linear(3, 3), nn.Linear(2, 2)
        self.tied = nn.Linear(6, 3)
        self.tied.weight = self.body.weight
        self.double()

    def train_step(self, x, y):
        logits = self.body(x) + self.tied(x).tanh()
        if (chosen := x[:, 0] > 1).any():
            logits = logits + chosen[:, None] * self.rare(logits)
        return F.cross_entropy(logits, y)

    def test_step(self, x, y):
        return F.cross_entropy(self.body(x), y)


def as_dicts(count, batch_size):
    rows = [{"x": x.double(), "y": y, "id": "a"} for x, y in zip(*samples(count), strict=True)]
    return DataLoader(rows, batch_size)


@pytest.mark.parametrize("shard", [False, True])
def test_step_methods_and_unused_parameters_are_synchronised(shard):
    def train(root, **options):
        recipe = tw.Recipe(epochs=2, lr=0.05, weight_decay=0.5)
        run = fit(
            Branching, None, as_dicts(23, 5), recipe, val=as_dicts(5, 2), root=root, **options
        )
        return run.model.state_dict(), run.summary["val/loss"]

    alone = train("alone")
    for together in on_ranks(3, lambda: train("together", shard=shard)):
        torch.testing.assert_close(together, alone, rtol=0, atol=1e-10)


def normalised():
    layers = nn.Linear(6, 8), nn.Unflatten(1, (2, 4)), nn.BatchNorm1d(2), nn.Flatten()
    return nn.Sequential(
        *layers, nn.BatchNorm1d(8, momentum=None), nn.Tanh(), nn.Linear(8, 3)
    ).double()


@pytest.mark.parametrize("shard", [False, True])
def test_synchronised_batch_norm_equals_torchs_on_the_whole_batch(shard):
    recipe = tw.Recipe(epochs=2, optimizer="sgd", lr=0.1, accumulate=2, sync_batch_norm=True)
    assert_agree(3, 1e-8, model=normalised, recipe=recipe, shard=shard)


def test_synchronised_batch_norm_may_match_a_pattern_of_activation_checkpointing():
    recipe = tw.Recipe(
        epochs=1, optimizer="sgd", sync_batch_norm=True, activation_checkpointing="*"
    )
    assert_agree(2, 1e-8, model=normalised, recipe=recipe)


def test_plain_batch_norm_never_gets_a_share_of_one_and_ranks_end_alike():
    first, *others = on_ranks(3, lambda: result("runs", normalised, train=wide_loader(17, 5)))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_accumulation_sends_gradients_once_for_each_update():
    def count_buckets():
        sent, recipe = [], tw.Recipe(steps=2, accumulate=4)

        def hook(state, bucket):
            sent.append(bucket.index())
            return (
                dist.all_reduce(bucket.buffer(), async_op=True)
                .get_future()
                .then(lambda future: future.value()[0])
            )

        engine = tw.Engine(mlp, loss, recipe, distributed=True)
        engine._strategy._wrapper.register_comm_hook(None, hook)
        for _ in range(2):
            engine.step(*loader(32))
        return sent

    assert on_ranks(2, count_buckets) == [[0, 0]] * 2


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_engine_in_the_users_loop_weights_each_ranks_batch(wrapped):
    x, y = next(iter(wide_loader(10, 10)))
    recipe = tw.Recipe(steps=3, lr=0.05, accumulate=2)

    def step_thrice():
        model = wide_mlp()  # from another seed on each rank
        own = slice(0, 3) if rank() == 0 else slice(3, 10)
        given = DistributedDataParallel(model) if wrapped else model
        engine = tw.Engine(given, loss, recipe, distributed=not wrapped)
        losses = [engine.step((x[own], y[own]), (-x[own], y[own])).loss for _ in range(3)]
        return model.state_dict(), losses

    torch.manual_seed(0)
    engine = tw.Engine(wide_mlp(), loss, recipe)
    losses = [engine.step((x, y), (-x, y)).loss for _ in range(3)]
    for together in on_ranks(2, step_thrice):
        torch.testing.assert_close(
            together, (engine.model.state_dict(), losses), rtol=0, atol=1e-10
        )


class Fragile(nn.Module):
    def __init__(self, phase):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)
        self.root, self.phase = Root(), phase

    def forward(self, x):
        hidden = self.norm(self.first(x)).abs() + 1
        is_bad = (x[:, :1] == 77).to(x.dtype)
        return self.last(self.root(hidden * (1 - is_bad) - is_bad * (self.phase == "forward")))


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


@pytest.mark.many_cases
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_overflow_on_one_rank_skips_the_step_on_all_and_names_the_rank(phase, shard, capsys):
    def train(root, batches):
        x, y = samples(18)
        x[11, 0] = 77  # the last sample of the second batch
        seen, indices = [], [list(range(6 * b, 6 * b + 6)) for b in batches]
        data = DataLoader(TensorDataset(x, y), batch_sampler=indices)
        options = {"root": root, "hooks": [seen.append], "shard": shard}
        run = fit(lambda: Fragile(phase), train=data, recipe=tw.Recipe(epochs=1), **options)
        found = [(r.step, r.phase, r.culprit, r.bad_rank) for r in seen if r.skipped]
        return run.model.state_dict(), found, run.history.get("bad_rank")

    for spoilt, clean in on_ranks(3, lambda: (train("a", [0, 1, 2]), train("b", [0, 2]))):
        assert spoilt[1] == [(2, phase, "root", 2)]
        assert spoilt[2][1] == 2
        torch.testing.assert_close(spoilt[0], clean[0], rtol=0, atol=0)
    assert capsys.readouterr().err.count(f"{phase} pass of rank 2, at layer 'root'") == 1


def test_loss_scales_fall_together():
    def scales():
        recipe = tw.Recipe(steps=3, scaler="dynamic", scaler_args={"scale": 8})
        engine, (x, y) = tw.Engine(mlp, loss, recipe, distributed=True), samples(4)
        spoilt = [x * torch.inf if (rank(), step) == (1, 1) else x for step in range(3)]
        return [engine.step((inputs, y)).loss_scale for inputs in spoilt]

    assert on_ranks(2, scales) == [[8, 8, 4]] * 2


def test_only_the_first_rank_speaks_and_writes(capsys):
    histories = on_ranks(2, lambda: fit(progress=True, val=loader(8)).history["step"].tolist())
    said = capsys.readouterr().err
    assert histories == [list(range(1, 11))] * 2
    assert (said.count("New run"), said.count("epoch 2/2")) == (1, 1)


def test_the_ranks_observations_are_those_of_one_device():
    def observed(root, shard):
        probe = tw.Probe(lambda model: {"size": model[0].weight.norm()}, every=3)
        run = fit(wide_mlp, train=wide_loader(), root=root, probes=[probe], shard=shard)
        snapshots = {step: tw.load(path) for step, path in run.snapshots.items()}
        return snapshots, run.history["size"], tw.load(run.path / "layers.safetensors")

    alone = observed("alone", False)
    for together in on_ranks(2, lambda: [observed(f"{s}", s) for s in (False, True)])[0]:
        torch.testing.assert_close(together[:2], alone[:2], rtol=0, atol=1e-10, equal_nan=True)
        assert repr(together[2]) == repr(alone[2])


def test_each_rank_holds_only_its_rows_of_a_sharded_model():
    def train():
        with pytest.raises(Stop):
            fit(shard=True, checkpoint_every=2, hooks=[stop_at(3)])

    on_ranks(2, train)
    (folder,) = only_run().path.glob("checkpoints/*")
    second = tw.load(folder / "rank-00001.safetensors")
    assert second["model"]["0.weight"]["thalweg.rows"].shape == (6, 6)
    assert second["model"]["2.weight"]["thalweg.rows"].shape == (1, 12)
    assert second["optimizer"][0]["exp_avg"]["thalweg.rows"].shape == (6, 6)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "lamb"},
        {"clip": tw.Clip(1, by="tensor_norm")},
        {"lars": True},
        {"boost": "O1"},
        {"precision": "O2"},
    ],
)
def test_sharding_refuses_what_needs_whole_tensors(settings):
    with pytest.raises(ValueError, match="shard=True cannot be combined with"):
        fit(recipe=tw.Recipe(epochs=1, **settings), shard=True, devices=2)


def test_what_would_let_ranks_drift_apart_is_refused():
    def attempts():
        net = mlp()
        with pytest.raises(ValueError, match="the loss reaches the original"):
            fit(
                net,
                lambda model, batch: loss(model, batch)["loss"] + net(batch[0]).sum(),
                shard=True,
            )
        with pytest.raises(ValueError, match="recipes differ in lr"):
            fit(recipe=tw.Recipe(epochs=1, lr=0.1 + rank()))
        with pytest.raises(ValueError, match="has max_norm"):
            fit(lambda: nn.Embedding(3, 2, max_norm=1))
        with pytest.raises(ValueError, match="sparse gradients"):
            fit(lambda: nn.Embedding(3, 2, sparse=True), shard=True)
        net[0].bias.register_hook(torch.neg)
        with pytest.raises(ValueError, match=r"'0\.bias' has a hook"):
            fit(net, shard=True)
        with pytest.raises(ValueError, match="returned a constant with weight 0"):
            fit(
                loss=lambda model, batch: {"loss": loss(model, batch)["loss"].item(), "weight": 0},
                shard=True,
            )
        with pytest.raises(RuntimeError, match="took different paths"):
            fit(lambda: nn.ModuleList([mlp(), mlp()]), lambda m, b: loss(m[rank()], b), shard=True)

    on_ranks(2, attempts)
