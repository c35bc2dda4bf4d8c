import copy
import dataclasses
import math

import pytest
import torch

import thalweg as tw
from thalweg.boost import Boost, DimReduce

DPSGD = {"optimizer": "dpsgd", "optimizer_args": {"l2_norm_clip": 1, "noise_multiplier": 1}}
REDUCED = Boost(dim_reduce=DimReduce(torch.eye(2)))


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"epochs": None}, ValueError, "exactly one of epochs and steps, got epochs=None and"),
        ({"steps": 7}, ValueError, "exactly one of epochs and steps, got epochs=1 and steps=7"),
        ({"epochs": 0}, ValueError, "epochs must be a whole number of at least 1, got 0"),
        ({"epochs": 1.5}, TypeError, "got 1.5"),
        ({"optimizer": "adamv"}, ValueError, "Unknown optimizer 'adamv'. Did you mean 'adam"),
        ({"schedule": "cosine"}, ValueError, "Did you mean 'warmup_cosine'"),
        ({"precision": "bfloat16"}, ValueError, "Did you mean 'bf16'"),
        ({"lr": "3e-4"}, TypeError, "lr must be a finite number >= 0, got '3e-4'"),
        ({"lr": math.nan}, ValueError, "got nan"),
        ({"clip": 0}, ValueError, "clip must be a finite number > 0"),
        ({"clip": True}, TypeError, "got True"),
        ({"weight_decay": -1}, ValueError, "weight_decay"),
        ({"accumulate": 0}, ValueError, "accumulate"),
        ({"seed": 2**32}, ValueError, "seed must be a whole number from 0 to 4294967295"),
        ({"optimizer_args": {"beta": 0.9}}, ValueError, "Did you mean 'betas'"),
        ({"optimizer_args": {"betas": (0.9, 2)}}, ValueError, "beta"),
        ({"optimizer_args": {"lr": 0.1}}, ValueError, r"Recipe\(lr=...\)"),
        ({"optimizer": "sgd", "optimizer_args": {"nesterov": "no"}}, TypeError, "True or False"),
        ({"optimizer": torch.optim.Adam, "optimizer_args": {"eps": -1}}, ValueError, "epsilon"),
        ({"optimizer": torch.optim.Rprop, "weight_decay": 0.1}, ValueError, "no weight decay"),
        (
            {"optimizer": torch.optim.LBFGS, "clip": 1},
            ValueError,
            "LBFGS cannot be combined with clip",
        ),
        ({"optimizer": "dpsgd"}, ValueError, "needs l2_norm_clip and noise_multiplier"),
        (DPSGD | {"clip": 1}, ValueError, "dpsgd cannot be combined with clip"),
        (DPSGD | {"precision": "fp16"}, ValueError, "combined with a loss scaler"),
        (DPSGD | {"boost": "O1"}, ValueError, "combined with less_bn"),
        ({"optimizer": "lars", "lars": True}, ValueError, "cannot be combined with lars"),
        ({"schedule": abs, "lr": 0.1}, ValueError, "returns the rate itself"),
        ({"schedule": tw.optim.warmup_cosine}, TypeError, "function from the update count"),
        ({"no_decay": [3]}, TypeError, "patterns of names"),
        ({"boost": Boost(loss_scale_group=[])}, TypeError, "groups must be a list"),
        ({"boost": Boost(loss_scale_group=["a", "a"])}, ValueError, "only once"),
        ({"precision": "O4"}, ValueError, "Unknown precision 'O4'"),
        ({"scaler": "dinamic"}, ValueError, "Did you mean 'dynamic'"),
        ({"scaler_args": {"scale": 8}}, ValueError, "scaler='none' takes no arguments"),
        ({"scaler": "dynamic", "scaler_args": {"factor": 1}}, ValueError, "above 1"),
        ({"scaler": "dynamic", "scaler_args": {"window": 0}}, ValueError, "window"),
        ({"scaler": "static", "scaler_args": {"scale": 0.5}}, ValueError, "at least floor=1"),
        ({"scaler": "static", "scaler_args": {"scale": 1e39}}, ValueError, "finite in float32"),
        ({"scaler": "group"}, ValueError, "needs groups"),
        (
            {"scaler": "group", "scaler_args": {"groups": ["a"], "scale": [1, 2]}},
            ValueError,
            "one for each",
        ),
        ({"optimizer": lambda params: torch.optim.SGD(params)}, TypeError, "takes no lr"),
        ({"boost": "O3"}, ValueError, "Unknown boost level 'O3'"),
        ({"boost": True}, TypeError, "boost must be None or a Boost"),
        ({"boost": REDUCED, "lr": 0.1}, ValueError, "dim_reduce cannot be combined with lr"),
        ({"boost": Boost(grad_accumulation=2), "accumulate": 3}, ValueError, "contradicts"),
        ({"boost": Boost(loss_scale_group=["a"]), "scaler": "static"}, ValueError, "contradicts"),
        ({"spike_guard": 3}, TypeError, "must be None or a SpikeGuard"),
        ({"keep_best": "val/accuracy"}, ValueError, 'mode="max"'),
        ({"keep_best": "train/loss"}, ValueError, "val/loss"),
        ({"no_decay": ["a"], "decay_groups": False}, ValueError, "needs decay_groups=True"),
    ],
)
def test_a_bad_setting_is_refused_when_the_recipe_is_made(fields, error, message):
    with pytest.raises(error, match=message):
        tw.Recipe(**{"epochs": 1} | fields)


def test_a_recipe_is_a_frozen_value():
    arguments = {"betas": [0.8, 0.9]}
    recipe = tw.Recipe(epochs=1, optimizer="Adam", lr=1, optimizer_args=arguments)
    arguments["eps"] = 1
    same = tw.Recipe(epochs=1, optimizer="adam", lr=1.0, optimizer_args={"betas": (0.8, 0.9)})
    assert {recipe, copy.deepcopy(recipe), dataclasses.replace(recipe)} == {same}
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.lr = 2
    with pytest.raises(TypeError):
        recipe.optimizer_args["eps"] = 1
