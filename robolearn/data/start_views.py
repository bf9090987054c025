"""Tells whether a camera's view has changed since training.

A policy stores the mean and the spread of the thumbnails of its episodes' first frames. Only those
are compared, because what a camera sees later in an episode changes with the robot's skill.
"""

from __future__ import annotations

import numpy as np

from robolearn.core.spec import Array, Image
from robolearn.data.preprocessing import fit, shrink

_THUMBNAIL_SIZE = 8
_LEAST_EPISODES = 10
_LEAST_DEVIATION = 0.03  # of the frame's own light; less than this is a camera's noise
_UNUSUAL, _UNFAMILIAR_SHARE = 3.0, 0.2  # deviations, and a share of the thumbnail's values


def thumbnail(frame: Array) -> Array:
    """Return a few dozen colours, relative to the light, which a policy ignores too."""
    colours = shrink(frame, fit(Image(*frame.shape), _THUMBNAIL_SIZE)).astype(np.float64)
    return (colours / (colours.mean((0, 1)) + 8)).ravel()


def is_unfamiliar(frame: Array, count: Array, mean: Array, squares: Array) -> bool:
    """Compare a frame with the moments of the thumbnails from training."""
    if count < _LEAST_EPISODES:
        return False
    deviation = np.sqrt(squares / (count - 1) + _LEAST_DEVIATION**2)
    return bool((abs(thumbnail(frame) - mean) > _UNUSUAL * deviation).mean() > _UNFAMILIAR_SHARE)
