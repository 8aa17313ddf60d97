"""What was measured of a candidate, and which of two is better."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, sqrt

import numpy as np

LEAST_NOISE = 0.02
"""Two sessions with the same settings differ by about this much, however long they are timed."""
_STANDARD_ERRORS = 3
_LEAST_SAVING, _LEAST_SAVED_BYTES = 0.1, 4 << 20
"""A driver counts memory in pages of 2 MiB, and counts other programs' too."""


@dataclass(frozen=True)
class Score:
    """A candidate's measured time and memory."""

    microseconds: float
    """For one request."""
    ratio: float
    """To the default's time in the same rounds."""
    noise: float
    """The share by which the ratio may be off."""
    nbytes: int

    def is_faster_than(self, other: "Score") -> bool:
        return self.ratio * (1 + max(self.noise, other.noise)) < other.ratio

    def beats(self, other: "Score") -> bool:
        """Memory decides only between times that are as equal as can be told, and not just too noisy to tell."""
        saved = other.nbytes - self.nbytes
        is_smaller = saved >= max(_LEAST_SAVED_BYTES, _LEAST_SAVING * other.nbytes)
        return self.is_faster_than(other) or (is_smaller and self.ratio <= other.ratio * (1 + LEAST_NOISE))


def compare(seconds: Sequence[float], default_seconds: Sequence[float]) -> tuple[float, float]:
    """The ratio and its noise, from the two sides' times in each round. A few disturbed rounds move neither."""
    logs = np.log(np.divide(seconds, default_seconds))
    middle = float(np.median(logs))
    deviation = 1.4826 * float(np.median(abs(logs - middle)))  # as a standard deviation
    return exp(middle), max(LEAST_NOISE, exp(_STANDARD_ERRORS * 1.2533 * deviation / sqrt(len(logs))) - 1)
