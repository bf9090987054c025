"""Reads a user's folder of images."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageOps

from robolearn.core.errors import InputError, describe
from robolearn.core.spec import Array, Image

_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff")


def read_images(folder: Path, to: Image) -> Array:
    """Return every image in `folder` and below it, resized to the shape of `to`."""
    folder = folder.expanduser()
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}", "Give --targets a folder of images")
    paths = [
        path
        for path in sorted(folder.rglob("[!.]*"))
        if path.suffix.lower() in _SUFFIXES and path.is_file()
    ]
    if not paths:
        raise InputError(f"{folder} holds no images", f"Put in some of {', '.join(_SUFFIXES)}")
    return np.array([_read(path, to) for path in paths])


def _read(path: Path, to: Image) -> Array:
    try:
        with PIL.Image.open(path) as file:
            upright = PIL.ImageOps.exif_transpose(file)
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise InputError(
            f"{path} is not a readable image ({describe(error)})", "Replace it, or take it out"
        ) from error
    if upright.mode.startswith("I"):  # 16 bits, which converting would clip
        upright = PIL.Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    canvas = PIL.Image.new("RGBA", upright.size, "white")
    canvas.alpha_composite(upright.convert("RGBA"))
    sized = canvas.convert("L" if to.channels == 1 else "RGB").resize((to.width, to.height))
    return np.asarray(sized).reshape(to.shape)
