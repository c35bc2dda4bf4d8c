import json
import math
import statistics

import pytest
import torch
from support.jobs import Stop, fit, loader, mlp, stop_at

import thalweg as tw
from thalweg.runs.seed_groups import seed_groups, spread


def seeded(seed, lr=0.05, **options):
    return fit(recipe=tw.Recipe(steps=2, lr=lr, seed=seed), **options)


def grouped(*runs):
    return seed_groups([json.loads((run.path / "run.json").read_text()) for run in runs])


def test_other_settings_code_or_data_part_runs_and_a_name_does_not():
    runs = [
        seeded(0),
        seeded(1, lr=0.1),
        seeded(2, name="another"),
        seeded(3, loss="softmax_cross_entropy"),
        seeded(4, train=loader(seed=9, shuffle=True)),
        seeded(5, config={"note": 1}),
        seeded(6, val=loader()),
        seeded(7, lr=0.1),
    ]
    assert grouped(*runs) == [[0, 2], [1, 7], [3], [4], [5], [6]]


def test_a_loaders_own_generator_may_follow_the_seed():
    def train(seed):
        return loader(shuffle=True, generator=torch.Generator().manual_seed(seed))

    assert grouped(*(seeded(seed, train=train(seed)) for seed in (0, 1))) == [[0, 1]]
    runs = [seeded(seed, train=loader(shuffle=seed < 2)) for seed in range(4)]
    assert grouped(*runs) == [[0, 1], [2, 3]]


def test_a_seed_in_the_config_may_also_choose_the_data():
    runs = [
        seeded(0, train=loader(seed=seed), config={"split": {"seed": seed, "share": share}})
        for seed, share in ((1, 0.1), (2, 0.1), (3, 0.2))
    ]
    assert grouped(*runs) == [[0, 1], [2]]


def test_a_seed_counts_once_and_an_unfinished_run_not_at_all(tmp_path):
    with pytest.raises(Stop):
        seeded(2, hooks=[stop_at(1)], root="failed")
    failed = tw.Run.open(*(tmp_path / "failed").iterdir())
    runs = seeded(0), seeded(1), seeded(0, resume=False), failed
    assert grouped(*runs) == [[0], [1, 2], [3]]


def test_the_same_seeds_from_other_pretrained_weights_are_another_group():
    def pretrained(value):
        model = mlp()
        for parameter in model.parameters():
            torch.nn.init.constant_(parameter, value)
        return model

    runs = [
        seeded(seed, model=pretrained(value), root=str(value))
        for value in (0.1, 0.2)
        for seed in (0, 1)
    ]
    assert grouped(*runs) == [[0, 1], [2, 3]]


def test_the_spread_is_the_sample_standard_deviation_and_hides_no_divergence():
    values = [0.3, 1e3, -7.0]
    assert spread(values) == pytest.approx((statistics.mean(values), statistics.stdev(values)))
    assert (spread([2.0]), spread([None])) == ((2.0, None), None)
    assert spread([0.825] * 3) == (0.825, 0)
    assert math.isnan(spread([1.0, "nan"]).mean)
    assert spread([1.0, math.inf]).mean == math.inf
