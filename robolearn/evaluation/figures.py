"""What a handful of episodes allows one to say."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

import numpy as np

CONFIDENCE = 0.95


def confidence_interval(returns: Sequence[float]) -> tuple[float, float] | None:
    """Return Student's interval for the mean. One episode gives none."""
    if len(returns) < 2:
        return None
    error = statistics.stdev(returns) / math.sqrt(len(returns))
    mean, reach = statistics.fmean(returns), _critical_t(len(returns) - 1) * error
    return mean - reach, mean + reach


def _critical_t(freedom: int) -> float:
    """With t = √freedom · tan(angle), the density is cos(angle) to the power freedom - 1."""
    edges = np.linspace(0, math.pi / 2, 10_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:]))
