"""Notes where the cube really is at every step of teaching.py. Nothing that learns reads this."""

import json
import time
from pathlib import Path

import numpy as np
from scripted_push import look

from robolearn.testing.scene.model import TARGET_RADIUS


def watch(observation, steps):
    cube, target = look()
    on_target = bool(np.linalg.norm(cube - target) <= TARGET_RADIUS)
    with Path("truth.jsonl").open("a") as file:
        print(json.dumps({"time": time.time(), "steps": steps, "on_target": on_target}), file=file)
    return False
