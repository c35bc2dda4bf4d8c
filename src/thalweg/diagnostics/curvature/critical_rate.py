"""The search for the smallest step along a direction that raises the loss."""

import math
from collections.abc import Callable
from functools import cache

from scipy.optimize import brentq

_FACTOR = 4
_MOST_CALLS = 20
_WIDENINGS = 10
_TOLERANCE = 0.01
_STEEPEST = 100  # times the slope at 0. It stands in for a loss that is not finite.


def critical_rate(rise: Callable[[float], float], slope: float, start: float) -> float:
    """Return the rate at which `rise` turns positive, to 1%, from about 10 calls and at most 20.

    It is infinite if the loss has not risen at a million times `start`. Rates are tried a factor
    of 4 apart, so a bump between two of them is missed.

    Args:
        rise: The loss after a step at this rate, less the loss before.
        slope: Its derivative at 0, which is negative.
        start: The first rate to try.

    Example:
        >>> round(critical_rate(lambda rate: rate * (rate - 3), slope=-3, start=0.1), 6)
        3.0
    """

    cliff = -_STEEPEST * slope

    @cache
    def chord(rate: float) -> float:
        """The mean slope up to `rate`: a straight line for a parabola, whose root is then exact."""
        mean = rise(rate) / rate if rate else slope
        return min(mean, cliff) if math.isfinite(mean) else cliff

    low, high, rate = 0.0, math.inf, start
    for _ in range(_WIDENINGS + 1):
        if chord(rate) > 0:
            high, rate = rate, rate / _FACTOR
        else:
            low, rate = rate, rate * _FACTOR
        if low and high < math.inf:
            break
    if high == math.inf:
        return math.inf
    while chord(high) == cliff and high > low * (1 + _TOLERANCE) > 0:  # nothing to interpolate
        middle = math.sqrt(low) * math.sqrt(high)
        low, high = (low, middle) if chord(middle) > 0 else (middle, high)
    least, calls = _TOLERANCE**2 * (low or high), _MOST_CALLS - chord.cache_info().currsize
    return float(brentq(chord, low, high, xtol=least, rtol=_TOLERANCE, maxiter=calls, disp=False))
