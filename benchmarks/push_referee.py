"""Logs for teaching.py whether the cube really is on its target. The learner never sees this."""

import json
import time
from pathlib import Path

import numpy as np
from scripted_push import look

from robolearn.core.spec import Observation
from robolearn.testing.scene import TARGET_RADIUS


def watch(observation: Observation, steps: int) -> bool:
    """Serve as an --end-function that never ends the episode."""
    cube, target = look()
    on_target = bool(np.linalg.norm(cube - target) <= TARGET_RADIUS)
    with Path("truth.jsonl").open("a") as file:
        print(json.dumps({"time": time.time(), "steps": steps, "on_target": on_target}), file=file)
    return False
