"""What went wrong in a run, in plain sentences."""

from thalweg.reporting.findings import diagnostics, losses, steps, stored
from thalweg.reporting.findings.explained import with_advice
from thalweg.reporting.run_data import RunData
from thalweg.runs.finding import CheckSkippedError, Findings
from thalweg.runs.run import RunSource, as_run

# Keyed by the text that the report shows when a check passes. Causes come before their effects.
_CHECKS = {
    "No harmful overflows": steps.overflows,
    "No collapse of the loss scale": steps.collapsing_scale,
    "No loss spikes": losses.spikes,
    "Training loss falls": losses.no_progress,
    "Most updates unclipped": steps.clipping,
    "Every layer learns": diagnostics.idle_layers,
    "Plausible validation loss": losses.bad_validation_loss,
    "No overfitting": losses.overfitting,
    "PCA plane explains enough": diagnostics.weak_planes,
}
_WITHOUT_METRICS = (diagnostics.idle_layers, diagnostics.weak_planes)


def findings(run: RunSource) -> Findings:
    """Return what the run's report says is wrong with it, the gravest first.

    Args:
        run: A `Run` or its folder, finished or not. A healthy one gives an empty list.

    Returns:
        A list with those of the curves, and those that `diagnose` has stored of the code and the
        data. Its `passed` and `untested` tell which checks found nothing, and which were not made.

    Example:
        >>> import tempfile, torch, thalweg as tw
        >>> data = torch.utils.data.DataLoader([(torch.ones(1), torch.full((1,), 9.0))])
        >>> with tempfile.TemporaryDirectory() as root:
        ...     model, recipe = torch.nn.Linear(1, 1), tw.Recipe(steps=10, clip=0.01)
        ...     run = tw.fit(model, "l2_loss", data, recipe, root=root, progress=False)
        ...     [finding.title for finding in findings(run)]
        ['The gradient was clipped on 100% of the updates.']
    """
    return run_checks(RunData(as_run(run)))


def run_checks(run: RunData) -> Findings:
    """Check the curves. The stored findings on the code and data go first: they name causes."""
    of_job = stored.job_checks(run)
    found, passed, untested = [*steps.failure(run), *of_job], of_job.passed, of_job.untested
    for name, check in _CHECKS.items():
        damage = "" if check in _WITHOUT_METRICS else run.metrics_damage
        try:
            own = [with_advice(run, finding) for finding in check(run)]
        except CheckSkippedError as reason:
            untested[name] = damage if damage and not run.steps else str(reason)
            continue
        found += own
        if own or (check is diagnostics.idle_layers and diagnostics.without_gradient(run)):
            continue
        if damage:  # a finding holds despite lost steps, but a pass does not
            untested[name] = damage
        else:
            passed.append(name)
    return Findings(found, passed, untested)
