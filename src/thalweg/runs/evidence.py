"""The entries of `run.json` that say what was checked besides the fingerprint."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What a job may differ in and still be a run's own, once a check has shown that.

    Attributes:
        content: The digest of the data's tensors and large collections, without code.
        sources: A digest of the user's functions, their files, and all values but texts and times.
        hooks: The digests of the hooks that can change the job.
        hooks_at_stop: Their digests at an interruption, since a notebook keeps their state.
        workers: The number and the set-up of the loader's workers, if batches can depend on those.
        mapped: For each reader of inputs, the files that count by content and not by name.
        blind_spot: Why the loading may read files unobserved, if it may.
        since: The steps up to this one were made by another job, which was continued on purpose.
        steps: The number of steps, once the run is finished.
        inputs_size: The bytes of `inputs.jsonl`, once the run is finished.
    """

    content: str
    sources: str
    hooks: list[str]
    workers: list[Any] | None
    mapped: dict[str, list[str]]
    blind_spot: str | None
    hooks_at_stop: list[str] | None = None
    since: int = 0
    steps: int = 0
    inputs_size: int = 0


@dataclass(frozen=True, kw_only=True)
class Verification:
    """A job that differed from the run has made its steps again, with the same results.

    Attributes:
        changes: What it differed in. The steps up to `step` were made before that change.
        repeated: The first and the last step of each interval that it made again.
    """

    time: str
    changes: list[str]
    step: int
    repeated: list[list[int]]

    @property
    def is_complete(self) -> bool:
        return self.repeated == [[1, self.step]]

    def caveat(self) -> str:
        """Say what an incomplete check has left open, and the way out."""
        first = self.repeated[-1][0]
        return (
            f"Steps 1 to {self.step} were made by the old code, before a change to "
            f"{', '.join(self.changes)}. Step 1 and steps {first} to {self.step} came out the same "
            f"with the change, and steps 2 to {first - 1} were not checked. If it acts only there, "
            "start afresh with resume=False or --fresh."
        )
