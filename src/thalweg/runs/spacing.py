"""A bounded number of steps, spread evenly over a run whose length may be unknown."""

from collections.abc import Collection, Sequence


class Spacing:
    """Chooses evenly spaced steps by their number alone, so that a resumed run chooses alike.

    Args:
        count: How many steps to keep.
        first: The first of them.
        last: The last of them, if it is known.
    """

    def __init__(self, count: int, first: int, last: int | None) -> None:
        self.count, self.is_open = count, last is None
        self._first, self._gaps = first, max(count - 1, 1)
        span = 0 if last is None else last - first
        places = min(count, span + 1)
        self._even = {first + round(span * index / max(places - 1, 1)) for index in range(places)}

    def wants(self, step: int, now: int) -> bool:
        """Tell whether `step` belongs in a run that has reached step `now`."""
        if not self.is_open or self.count < 2:
            return step in self._even
        # Without a length, double the spacing whenever it fills all places but the last one's.
        spacing = 1 << ((now - self._first) // self._gaps).bit_length()
        return (step - self._first) % spacing == 0

    def is_in_first_gap(self, step: int) -> bool:
        """Tell whether `step` lies between the first two steps of a run of known length."""
        return self._first < step < min(self._even - {self._first}, default=0)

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
