"""The report on a job that hangs: where each rank is, and which one the others wait for."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple


class Status(NamedTuple):
    """What a rank's watchdog tells the others.

    Attributes:
        heartbeat: Differs each time.
        seconds: Since the rank's last progress.
        is_overdue: It is in a step, and for far longer than usual.
        is_loading: It is waiting for a batch.
        collectives: How many it has entered.
    """

    heartbeat: float
    seconds: float
    is_overdue: bool
    is_loading: bool
    collectives: int


def report_lines(
    statuses: Mapping[int, Status],
    stacks: Mapping[int, Sequence[str] | None],
    silent: Sequence[int],
    *,
    has_store: bool,
) -> Iterator[str]:
    """Name the missing ranks, and then give each stack once, with the ranks that have it."""
    if not has_store:
        yield (
            "Missing: the store through which the ranks have met, so no other rank can be asked. "
            "Rank 0 serves it, or torchrun on the first machine."
        )
    elif silent:
        yield (
            f"Missing: {_named(silent)}, from which no answer comes. Such a process is frozen or "
            "gone, or holds the GIL in compiled code."
        )
    most = max(status.collectives for status in statuses.values())
    if behind := [rank for rank, status in statuses.items() if status.collectives < most]:
        yield f"Missing: {_named(behind)}, for which the others wait in a collective."
    alike: dict[tuple[bool, tuple[str, ...]], list[int]] = defaultdict(list)
    for rank, status in sorted(statuses.items()):
        alike[status.is_loading, tuple(stacks[rank] or ())].append(rank)
    for (is_loading, stack), ranks in alike.items():
        yield f"Stack of {_named(ranks)}{', waiting for a batch' * is_loading}:"
        yield from (f"  {line}" for line in stack)


def _named(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)))}"
