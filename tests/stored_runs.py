"""Writes runs with stored episodes and events, without starting any service."""

import json
from contextlib import closing

import numpy as np
from support import make_step

from robolearn import Box, Image, Spec
from robolearn.data.episodes import EpisodeWriter
from robolearn.data.run import Run

SPEC = Spec({"eye": Image(8, 8)}, Box([-1], [1]), 0.01, simulated=True)


def episode(number, length, reward=1.0, **ending):
    """Return steps whose pixels are 40 times `number`. Without an `ending` it is unfinished."""
    fields = [{}, *[{"reward": reward}] * (length - 1), {"reward": reward, **ending}]
    return [
        make_step(SPEC, number, index, np.uint8(40 * number % 256), **each)
        for index, each in enumerate(fields)
    ]


def write_run(path, *episodes, spec=SPEC):
    """Append these episodes to the run at `path`, and return the run."""
    run = Run(path)
    with run.claim("serve"), closing(EpisodeWriter(run, spec)) as writer:
        for steps in episodes:
            writer.write(steps)
    return run


def cut_run(path):
    """Return a run whose episodes ended in every possible way, and which has no events."""
    return write_run(
        path,
        episode(1, 4, terminated=True, success=True, end_reason="goal <b>reached"),
        episode(2, 3, truncated=True, partial=True, end_reason="paused"),
        episode(3, 5),  # a stop leaves no last step
        episode(4, 6, truncated=True),
        episode(5, 2),  # nor does a crash
    )


def add_events(run, episodes):
    event = {"kind": "episode", "time": 1.0, "seconds": 1.0, "steps": 0, "length": 10, "return": 0}
    line = json.dumps(event | {"success": False, "assisted_steps": 0}).replace(": 0,", ": %d,", 2)
    run.events.write_text("".join(f"{line % (10 * n, n)}\n" for n in range(1, episodes + 1)))
