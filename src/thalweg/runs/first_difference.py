"""Finding the first step in which two runs differ, from their folders alone."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from thalweg.core.fingerprint import fingerprint
from thalweg.data.observation import UNKNOWN
from thalweg.runs import identity
from thalweg.runs.directory import RunDirectory
from thalweg.runs.metrics import History, passed_over
from thalweg.runs.record import Record
from thalweg.runs.run import Run, RunSource, as_run
from thalweg.runs.step_digests import read_digests
from thalweg.weights import references

What = Literal["samples", "batch content", "rate", "loss", "weights"]


@dataclass(frozen=True)
class Difference:
    """The first step in which two runs differ.

    Attributes:
        what: The first of "samples", "batch content", "rate", "loss" and "weights" to differ there.
        evidence: A sentence for people, which may change between releases.
    """

    step: int
    what: What
    evidence: str

    def __str__(self) -> str:
        what = "learning rate" if self.what == "rate" else self.what
        return f"They part at step {self.step:,}, in the {what}. {self.evidence}"


def first_difference(a: RunSource, b: RunSource) -> Difference | None:
    """Return where two runs part, or None if all the steps that both have made are the same.

    Args:
        a: A `Run` or its folder, finished or not. Neither model nor data is needed.

    Example:
        >>> import tempfile, torch, thalweg as tw
        >>> data = torch.utils.data.DataLoader([(torch.ones(1), torch.zeros(1))])
        >>> job = (lambda: torch.nn.Linear(1, 1)), "l2_loss", data
        >>> with tempfile.TemporaryDirectory() as root:
        ...     recipes = tw.Recipe(steps=4), tw.Recipe(steps=4, schedule=lambda t: 1e-3 / (t + 1))
        ...     print(first_difference(*(tw.fit(*job, one, root=root) for one in recipes)))
        They part at step 2, in the learning rate. It is 0.001 and 0.0005.
    """
    sides = _Side(as_run(a)), _Side(as_run(b))
    if not (count := min(side.steps for side in sides)):
        return None
    found = _in_steps(*sides, count)
    return _in_stored_weights(*sides, found.step - 1 if found else count) or found


class _Side:
    def __init__(self, run: Run) -> None:
        self.directory, self.record = RunDirectory(run.path), Record.read(run.path)
        self.history: History = run.history
        self.steps = int(self.history["step"].max(initial=0))

    def column(self, name: str, count: int) -> Any:
        """Return a value for each step. Those whose rows are lost are masked."""
        values, rows = np.ma.masked_all(self.steps), self.history["step"] > 0
        values[self.history["step"][rows] - 1] = self.history[name][rows]
        return values[:count]

    def passed_over(self, count: int) -> NDArray[np.bool_]:
        return np.isin(np.arange(1, count + 1), self.history["step"][passed_over(self.history)])


def _in_steps(a: _Side, b: _Side, count: int) -> Difference | None:
    """Return the earliest difference, and within a step the cause before its effects."""
    found: list[Difference] = []

    def note(differs: NDArray[Any], what: What, evidence: str, *values: NDArray[Any]) -> None:
        for row in differs.nonzero()[0][:1].tolist():
            shown = (repr(float(own[row])) for own in values)
            found.append(Difference(row + 1, what, evidence.format(*shown)))

    def compare(name: str, what: What, subject: str) -> None:
        ours, theirs = a.column(name, count), b.column(name, count)
        differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
        subject = subject.replace("{", "{{").replace("}", "}}")
        note(np.ma.filled(differs, False), what, f"{subject} is {{}} and {{}}.", ours, theirs)

    note(a.passed_over(count) != b.passed_over(count), "samples", "One run has them in skip_steps.")
    samples = [read_digests(side.directory.samples, 1, count, columns=1)[:, 0] for side in (a, b)]
    note(_known_to_differ(*samples), "samples", "The indices, or their order, are not the same.")
    # A batch's digest is that of its shards, so it follows the number of ranks.
    if len({start.get("ranks", 1) for side in (a, b) for start in side.record.starts}) == 1:
        batches = [read_digests(side.directory.digests, 1, count)[:, 0] for side in (a, b)]
        are_indexed = all(own.all() for own in samples)
        evidence = "The indices are the same." if are_indexed else "No indices are recorded."
        note(_known_to_differ(*batches), "batch content", evidence)
    starts = {side.record.fingerprint.get(identity.WEIGHTS) for side in (a, b)}
    if len(starts) > 1 and not (a.record.parent or b.record.parent):
        found.append(Difference(1, "weights", "Their initial weights differ."))
    compare("lr", "rate", "It")
    if all("groups" in side.record.recipe for side in (a, b)):
        for name in sorted(n for n in a.history.keys() & b.history.keys() if n.startswith("lr/")):
            compare(name, "rate", f"That of {name.removeprefix('lr/')!r}")
    compare("train/loss", "loss", "It")
    compare("grad_norm", "weights", "The loss is the same, but the gradient's norm")
    return min(found, key=lambda difference: difference.step, default=None)


def _known_to_differ(ours: NDArray[np.uint64], theirs: NDArray[np.uint64]) -> NDArray[np.bool_]:
    differs: NDArray[np.bool_] = (ours != theirs) & (ours != UNKNOWN) & (theirs != UNKNOWN)
    return differs


def _in_stored_weights(a: _Side, b: _Side, last: int) -> Difference | None:
    """Compare the snapshots up to step `last`. Weights that have parted do not meet again."""
    paths = [side.directory.snapshots.paths() for side in (a, b)]
    steps = sorted(step for step in paths[0].keys() & paths[1].keys() if 0 < step <= last)

    def differ(step: int) -> bool:
        weights = (sorted(references.load(own[step]).items()) for own in paths)
        return len({fingerprint(own, "snapshot").digest for own in weights}) > 1

    if steps and differ(steps[-1]):
        place = bisect_left(steps, True, key=differ)
        step, earlier = steps[place], steps[place - 1] if place else 0
        unseen = f" It may have begun at any step after {earlier:,}." * (step > earlier + 1)
        return Difference(step, "weights", f"The step's recorded numbers are the same.{unseen}")
    results = [
        (side.record.weights or {}).get("fingerprint")
        for side in (a, b)
        if side.record.status == "finished" and side.steps == last and not side.record.best_step
    ]
    if len(set(results)) > 1:
        return Difference(last, "weights", "Every step's recorded numbers are the same.")
    return None
