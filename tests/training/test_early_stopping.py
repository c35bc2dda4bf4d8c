"""Early stopping, and keeping the best weights."""

import math

import pytest
import torch
from safetensors.torch import load_file
from support.jobs import assert_same_bits, fit, loader, loss, mlp
from torch import nn

import thalweg as tw


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        self.steps += self.training
        return super().forward(x)


def scripted(scores, **settings):
    """Train for one step an epoch, with these validation scores."""

    def scored(model, batch):
        return loss(model, batch) | {"score": scores[max(int(model.steps) - 1, 0)]}

    recipe = tw.Recipe(epochs=len(scores), **settings)
    return fit(Counting, scored, loader(8), recipe, val=loader(8))


@pytest.mark.parametrize(
    ("scores", "settings", "steps"),
    [
        ([5, 4, 4, 6, 3, 2], {"mode": "min", "patience": 2}, 4),
        ([5, 4, 4, 3, 3, 2], {"mode": "min", "patience": 2}, 6),
        ([5, 4.9, 4.8, 1], {"mode": "min", "patience": 2, "min_delta": 0.5}, 3),
        ([1, 2, math.nan, 3], {"mode": "max", "patience": 1}, 3),
    ],
)
def test_early_stopping_ends_the_run_when_patience_runs_out(scores, settings, steps):
    stopping = tw.EarlyStopping("val/score", **settings)
    first, again = (scripted(scores, early_stopping=stopping) for _ in range(2))
    assert (first.status, first.steps_trained, again.steps_trained) == ("finished", steps, 0)
    assert max(first.snapshots) == first.model.steps == steps


def test_the_best_weights_and_their_metrics_are_the_result():
    best = tw.Best("score", mode="max")
    run, again = (scripted([math.nan, 1, 7, 7, 2], keep_best=best) for _ in range(2))
    assert (run.summary["val/score"], run.summary["val/loss"]) == (7, run.history["val/loss"][2])
    for model in (run.model, again.model, tw.Run.open(run.path, Counting).model):
        assert_same_bits(model, load_file(run.snapshots[3]))


def test_val_counts_in_the_identity_when_it_steers(capsys):
    recipe = tw.Recipe(epochs=1, keep_best="val/loss")
    assert [fit(recipe=recipe, val=loader(seed=s)).steps_trained for s in (1, 2, 1)] == [5, 5, 0]
    assert " in val." in capsys.readouterr().err


def test_an_engine_refuses_early_stopping():
    with pytest.raises(ValueError, match=r"Use tw\.fit"):
        tw.Engine(mlp, loss, tw.Recipe(steps=1, early_stopping=True))
