"""A script that plays the person, for `robolearn emulate so101 --push` and push.toml.

It sees where the cube really is, as someone beside the table would. The policy and the classifier
get only the camera and the joints.
"""

import json
import os
from urllib.request import ProxyHandler, build_opener

import numpy as np

SCENE = os.environ.get("PUSH_SCENE", "http://127.0.0.1:7544")
STRIDE, HEIGHT = 0.01, 0.024  # metres: the most in one step, and of the tip above the table
BEHIND, NEAR_ENOUGH = 0.042, 0.012  # metres from the cube's middle
PATIENCE, HELP = 8, 8  # steps without progress before taking over, and how many are taken

rng, episode = np.random.default_rng(int(os.environ.get("PUSH_SEED", 0))), {}


def look():
    with build_opener(ProxyHandler({})).open(f"{SCENE}/truth", timeout=1) as reply:
        truth = json.load(reply)
    return np.array(truth["cube"]), np.array(truth["target"])


def finger(tip):
    """The middle of the two closed jaws is a little further out than the fixed one's tip."""
    return tip[:2] * (1 + 0.012 / np.linalg.norm(tip[:2]))


def push(tip, cube, goal):
    """Return a move of the tip: round the cube to behind it, and then along the line to `goal`."""
    left = np.linalg.norm(goal - cube)
    ahead = (goal - cube) / left
    aside = np.array([-ahead[1], ahead[0]])
    along, across = (finger(tip) - cube) @ ahead, (finger(tip) - cube) @ aside
    lined_up = np.exp(-((across / 0.008) ** 2)) * (along < 0)
    is_clear = np.clip((-along - 0.02) / (BEHIND - 0.025), 0, 1)  # to cross behind the cube
    forwards = lined_up * min(0.6 * STRIDE, left / 2) - (1 - lined_up) * (along + BEHIND) / 2
    berth = np.sign(across) * max(0, BEHIND - abs(across)) * (along > -0.015)
    sideways = berth - across * 0.7 * max(is_clear, np.exp(-((across / 0.03) ** 2)) * (along < 0))
    move = (ahead * forwards + aside * sideways) * (left > NEAR_ENOUGH)
    move = move / max(1, abs(move).max() / STRIDE)
    return np.append(move, np.clip((HEIGHT - tip[2]) / 4, -STRIDE, STRIDE))


def shaky(move):
    return move + rng.normal(0, 0.1 * STRIDE, len(move))


def demonstrate(observation, steps):
    if steps == 0:
        episode["done"] = 0
    return shaky(push(observation["tip"], *look()))


def is_done(observation):
    """Press the success key, a moment after the cube is well on the target."""
    cube, target = look()
    episode["done"] += np.linalg.norm(target - cube) < 1.5 * NEAR_ENOUGH
    return episode["done"] > 5


def blunder(observation, steps):
    """Fail as a policy might, for the classifier: miss the target, then go there without a cube."""
    tip, (cube, target) = observation["tip"], look()
    if steps == 0:
        episode.update(side=np.sign(cube[1]), berth=rng.uniform(0.036, 0.045))
        episode["turn"] = rng.choice([0, 30, 50, 70, 70])
    (x, y), reach = cube - target, np.linalg.norm(target - cube)
    if reach < 0.03:  # any nearer, and it would be no failure
        episode["turn"] = min(episode["turn"], steps)
    if steps < episode["turn"]:  # round the target and past it
        angle = min(abs(np.arctan2(y, x)), 0.95 * np.pi) - 0.6
        around = np.array([np.cos(angle), episode["side"] * np.sin(angle)])
        return shaky(push(tip, cube, target + episode["berth"] * around))
    if steps == episode["turn"] or steps % 10 == 0:
        episode["spot"] = target + rng.uniform([-0.05, -0.03], [0.01, 0.03])
    move, away = episode["spot"] - tip[:2], finger(tip) - cube
    move *= min(1, STRIDE / np.linalg.norm(move))
    if (gap := np.linalg.norm(away)) < 1.1 * BEHIND:  # slide round the cube
        move += away / gap * (1.1 * BEHIND - gap - min(0, move @ away / gap))
    return shaky(np.append(move, (HEIGHT - tip[2]) / 4))


def assist(observation, steps):
    """Take over for a moment whenever the policy has stopped getting anywhere."""
    tip, (cube, target) = observation["tip"], look()
    left = np.linalg.norm(target - cube)
    behind = cube - 0.6 * BEHIND * (target - cube) / left
    to_do = 2 * left + np.linalg.norm(finger(tip) - behind)
    if steps == 0 or to_do < episode["best"] - 0.002 or steps < episode["until"]:
        episode.update(best=to_do, since=steps, until=episode["until"] if steps else 0)
    elif steps - episode["since"] > PATIENCE or to_do > episode["best"] + 0.025:
        episode["until"] = steps + HELP
    return shaky(push(tip, cube, target)) if steps < episode["until"] else None
