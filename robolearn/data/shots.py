"""Cuts a camera's frames into shots: stretches in which it shows the same view.

A fixed camera makes one shot of an episode, whatever moves before it. A camera on a moving wrist
begins a new one every few steps.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from robolearn.core.spec import Array

# Ten steps apart, a moving camera's edges correlate by about 0, and a fixed one's by 0.3 or more.
_SAME_VIEW = 0.2
_SIDE = 32  # larger frames are thinned to between this and twice as many rows


class Shot(NamedTuple):
    first_row: int
    edges: Array  # of its first frame: the differences of diagonal neighbours, with a norm of 1


def shot_of(frame: Array, row: int, previous: Shot | None) -> Shot:
    """Return `previous` if the frame continues it, or else a shot that begins at `row`."""
    step = max(1, len(frame) // _SIDE)
    values = frame[::step, ::step].astype(np.float32)
    edges = (values[1:, 1:] - values[:-1, :-1]).ravel()
    edges /= np.linalg.norm(edges) or 1
    return previous if previous and edges @ previous.edges > _SAME_VIEW else Shot(row, edges)
