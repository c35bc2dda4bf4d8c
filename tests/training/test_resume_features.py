"""Each feature that has state, stopped twice and resumed from the files."""

import numpy as np
import pytest
from support.features import (
    FEATURES,
    spiking,
    without_batch_norm,
)
from support.jobs import Stop, assert_same_bits, fit, loader, residual_net, stop_at
from torch.utils.data import DataLoader

import thalweg as tw


@pytest.mark.many_cases
@pytest.mark.parametrize("feature", FEATURES)
def test_a_stopped_run_ends_with_the_same_bits(feature):
    factors = [1.0] * 14 + [99.0 if feature == "spike guard" else 1.0, 1.0]
    batches = [(*batch, factor) for batch, factor in zip(loader(128), factors, strict=True)]
    job = {
        "model": without_batch_norm if feature == "dpsgd" else residual_net,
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
    np.testing.assert_equal(*(run.history | {"seconds": 0} for run in (resumed, unbroken)))
