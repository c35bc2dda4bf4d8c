"""Each feature that has state, stopped twice and resumed from the files."""

import pytest
from support.comparing import assert_same_history
from support.features import FEATURES, model_and_batches, spiking
from support.jobs import Stop, assert_same_bits, fit, stop_at
from torch.utils.data import DataLoader

import thalweg as tw


@pytest.mark.many_cases
@pytest.mark.parametrize("feature", FEATURES)
def test_a_stopped_run_ends_with_the_same_bits(feature):
    model, batches = model_and_batches(feature)
    job = {
        "model": model,
        "loss": spiking,
        "train": DataLoader(batches, None),
        "recipe": tw.Recipe(steps=50, **FEATURES[feature]),
        "val": batches[:2],
        "snapshots": 0,
    }
    unbroken = fit(**job, root="unbroken")
    for step in (14, 36):
        with pytest.raises(Stop):
            fit(**job, checkpoint_every=11, hooks=[stop_at(step)])
    resumed = fit(**job)

    assert resumed.steps_trained == unbroken.steps_trained - 33
    assert not unbroken.history["skipped"].all()
    assert_same_bits(resumed.model, unbroken.model)
    assert_same_history(resumed, unbroken)
