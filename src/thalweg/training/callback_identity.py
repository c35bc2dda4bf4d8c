"""The parts of a job's identity that stand for its callbacks."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from thalweg.core.batches import cpu_copy
from thalweg.core.fingerprint import UnfingerprintableError, fingerprint
from thalweg.core.notices import logger
from thalweg.training.callbacks import places
from thalweg.training.hook_digest import callback_digest, values_read_by
from thalweg.training.job import Job


@dataclass(frozen=True)
class _Start:
    """A callback's digest and `state_dict` before any step."""

    digest: str
    state: Any


# By `id`, the callbacks that a job has changed: the digest that it left, and their start.
_USED: dict[int, tuple[str, _Start]] = {}


@contextmanager
def callback_parts(job: Job) -> Iterator[dict[str, str]]:
    """Enclose a job's use of its callbacks, and yield each one's part of the fingerprint.

    A callback that an earlier job has changed, as in a notebook, is reset to how it was before
    that job. Otherwise the same call would be another job each time.
    """
    callbacks = places(job.callbacks.members)
    starts = [_start_of(job, place, one) for place, one in callbacks]
    try:
        yield {
            place: fingerprint((start.digest, values_read_by(one, job)), place).digest
            for (place, one), start in zip(callbacks, starts, strict=True)
        }
    finally:
        for (place, one), start in zip(callbacks, starts, strict=True):
            with suppress(UnfingerprintableError, TypeError):  # or it has no weak references
                if (digest := callback_digest(one, place, job)) != start.digest:
                    weakref.finalize(one, _USED.pop, id(one), None)
                    _USED[id(one)] = digest, start


def _start_of(job: Job, place: str, callback: Any) -> _Start:
    digest, is_stateful = callback_digest(callback, place, job), hasattr(callback, "state_dict")
    left_with, start = _USED.get(id(callback), ("", None))
    own = start if left_with == digest else None
    of_rank_zero = job.ranks.broadcast(own)  # a rank that was started here has only a copy
    if (earlier := own or of_rank_zero) is None:
        return _Start(digest, cpu_copy(callback.state_dict()) if is_stateful else None)
    if is_stateful:
        logger.info(f"{place} was used in an earlier job, and gets its state from before that.")
        callback.load_state_dict(cpu_copy(earlier.state))
    return earlier
