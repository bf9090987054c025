"""Pictures of a dataset, brought to a camera's size."""

from __future__ import annotations

import numpy as np
import PIL.Image

from robolearn.core.spec import Array, Image


def sized(picture: PIL.Image.Image, to: Image) -> Array:
    picture = picture.convert("L" if to.channels == 1 else "RGB")
    return np.asarray(picture.resize((to.width, to.height), PIL.Image.Resampling.BOX)).reshape(
        to.shape
    )
