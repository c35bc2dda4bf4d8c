"""A bounded number of steps, spread evenly over a run whose length may be unknown."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Pace:
    """A limit on how often a run stores something that takes time.

    Attributes:
        free: The number of writes that is allowed however short the run is.
        steps: A longer run may write once for each so many steps. A power of two.
    """

    free: int
    steps: int

    def most(self, span: int) -> int:
        """Return how many are allowed from one step to that `span` steps later."""
        return max(self.free, span // self.steps + 1)


UNLIMITED = Pace(free=sys.maxsize, steps=1)


class Spacing:
    """Chooses evenly spaced steps by their number alone, so that a resumed run chooses alike.

    Args:
        count: How many steps to keep.
        first: The first of them.
        last: The last of them, if it is known.

    Attributes:
        steps: The chosen ones, if the last is known.
        is_paced: There are fewer for the sake of `pace`.
    """

    def __init__(self, count: int, first: int, last: int | None, pace: Pace = UNLIMITED) -> None:
        self._first, self._pace, self.is_open = first, pace, last is None
        span = 0 if last is None else last - first
        self.count = count if last is None else min(count, pace.most(span))
        self.is_paced = pace.free < count if last is None else self.count < min(count, span + 1)
        places = min(self.count, span + 1)
        self.steps = {first + round(span * index / max(places - 1, 1)) for index in range(places)}

    def wants(self, step: int, now: int) -> bool:
        """Tell whether `step` belongs in a run that has reached step `now`."""
        if not self.is_open or self.count < 2:
            return step in self.steps
        span = now - self._first
        least = min(_doubling(span, self._pace.free), self._pace.steps)
        return (step - self._first) % max(_doubling(span, self.count), least) == 0

    def is_in_first_gap(self, step: int) -> bool:
        """Tell whether `step` lies between the first two steps of a run of known length."""
        return self._first < step < min(self.steps - {self._first}, default=0)

    def surplus(self, earlier: Sequence[int], now: int, pinned: Collection[int] = ()) -> list[int]:
        """Return which of the ascending `earlier` steps must go to make room for step `now`.

        Args:
            pinned: These stay, and take no room.
        """
        steps, dropped = [*earlier, now], []
        for _ in range(sum(step not in pinned for step in steps) - self.count):
            trios = zip(steps, steps[1:], steps[2:], strict=False)
            gaps = {step: after - before for before, step, after in trios if step not in pinned}
            if not gaps:
                break
            # Prefer a step that is not wanted, and among those the one that leaves the least gap.
            dropped.append(min(gaps, key=lambda step: (self.wants(step, now), gaps[step])))
            steps.remove(dropped[-1])
        return dropped


def _doubling(span: int, count: int) -> int:
    """Without a length, the spacing doubles whenever it fills all places but the last one's."""
    return 1 << (span // max(count - 1, 1)).bit_length()
