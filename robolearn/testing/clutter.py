"""The cluttered table of the SO-101's scene: a texture, stray things, light and shadows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from robolearn.core.spec import Array

_THINGS = 14
_AREA = (0.1, -0.2), (0.42, 0.2)  # corners, in metres
_CLEARANCE = 0.05  # metres from the middle of a thing to the cube or the target
_COLOUR_DISTANCE = 0.5  # from the cube's colour, so that a colour reward stays true
_TEXTURE_SIZE, _SHADOW_SIZE = 256, 256  # pixels; a processor draws these


def add_clutter(mujoco: Any, spec: Any, table: Any) -> None:
    """The things touch nothing, so that the task stays the same and only its picture changes."""
    size = {"width": _TEXTURE_SIZE, "height": _TEXTURE_SIZE, "nchannel": 3}
    texture = spec.add_texture(name="wood", type=mujoco.mjtTexture.mjTEXTURE_2D, **size)
    texture.data = _wood().tobytes()
    material = spec.add_material(name="wood", texrepeat=[5, 5], specular=0)
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = "wood"
    table.material, table.rgba = "wood", [1, 1, 1, 1]

    shapes, rng = mujoco.mjtGeom, np.random.default_rng(0)
    for index in range(_THINGS):
        body = spec.worldbody.add_body(name=f"thing{index}", mocap=True)
        shape = shapes.mjGEOM_BOX if index % 3 else shapes.mjGEOM_CYLINDER
        half_size = rng.uniform([0.007, 0.007, 0.003], [0.03, 0.02, 0.02])
        body.add_geom(name=body.name, type=shape, size=half_size, contype=0, conaffinity=0, group=0)
    spec.worldbody.add_light(name="lamp", cutoff=40, exponent=1, castshadow=True)
    spec.visual.headlight.diffuse = spec.visual.headlight.specular = [0] * 3
    spec.visual.quality.shadowsize = _SHADOW_SIZE
    spec.stat.extent = 0.6  # metres; it sets the range of the shadow map's depths


def rearrange(
    model: Any, rng: np.random.Generator, keep_clear: Sequence[Array], cube_colour: Array
) -> None:
    """Give the things new places and colours, and the lamp a new place, strength and tint."""
    colours = rng.uniform(0.05, 0.95, (20 * _THINGS, 3))
    colours = colours[np.linalg.norm(colours - cube_colour, axis=1) > _COLOUR_DISTANCE]
    places = rng.uniform(*_AREA, (20 * _THINGS, 2))
    places = places[np.linalg.norm(places[:, None] - keep_clear, axis=2).min(1) > _CLEARANCE]
    for index in range(_THINGS):
        body, turn = model.body(f"thing{index}"), rng.uniform(0, np.pi)
        body.pos[:2], body.quat[:] = places[index], [np.cos(turn), 0, 0, np.sin(turn)]
        model.geom(f"thing{index}").rgba[:3] = colours[index]
    lamp, light = model.light("lamp"), rng.uniform(0.7, 1.1) * rng.uniform(0.88, 1, 3)
    offset = np.array([*rng.uniform(-0.4, 0.4, 2), 0.8])
    lamp.pos[:], lamp.dir[:] = (
        np.append(np.mean(_AREA, 0), 0) + offset,
        -offset / np.linalg.norm(offset),
    )
    lamp.diffuse[:], model.vis.headlight.ambient[:] = 0.55 * light, 0.5 * light


def _wood() -> Array:
    rng, side = np.random.default_rng(0), _TEXTURE_SIZE

    def streaks(rows: int, columns: int) -> Array:
        coarse = Image.fromarray(rng.random((rows, columns), np.float32))
        return np.asarray(coarse.resize((side, side), Image.Resampling.BICUBIC))

    grain = 0.7 + 0.2 * streaks(16, 3) + 0.2 * streaks(96, 8)
    return (grain[..., None] * [190, 170, 135]).astype(np.uint8)
