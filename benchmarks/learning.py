"""Train recipes on tasks and seeds in lockstep, and draw their curves with intervals.

python benchmarks/learning.py FOLDER [--recipes NAME ...] [--tasks NAME ...] [--seeds 0 1 2]

A recipe is `default`, one of the ablations below, `sb3`, or settings such as `width=128,n_step=5`.
Each run takes one core and leaves one file in FOLDER, and a run that has its file is skipped. It
uses the real policy, sampler and algorithm, without the services. The MuJoCo tasks need
`pip install dm_control imageio` and Debian's libosmesa6, and `sb3` needs stable-baselines3.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from bench import report

from robolearn.core.platform import tune_allocator, usable_cores
from robolearn.core.settings import read_settings
from robolearn.telemetry.metrics import first_skilled

Result = dict[str, Any]


class Task(NamedTuple):
    environment: str
    steps: int
    goal: float | None = None  # a run stops when ten episodes in a row average this


TASKS = {
    "reach": Task("reach_task:YardstickReach-v0", 4500, 200),
    "clutter": Task("reach_task:Clutter-v0", 7500, 200),
    "marker": Task("reach_task:Marker-v0", 7500, 200),
    "track": Task("reach_task:YardstickTrack-v0", 7500, 175),
    "disguised": Task("other_tasks:Disguised-v0", 7500, 2),
    "delayed": Task("other_tasks:Delayed-v0", 7500, 200),
    "desk": Task("other_tasks:Desk-v0", 7500, -12),
    "sparse": Task("other_tasks:SparseDesk-v0", 7500, 30),
    "pole": Task("other_tasks:PixelPole-v0", 8000, 180),
    "arm": Task("other_tasks:PixelReacher-v0", 10_000, -3.75),
    # Each of these is 100,000 frames.
    "cartpole": Task("control_suite:CartpoleSwingup-v0", 12_500),
    "reacher": Task("control_suite:ReacherEasy-v0", 25_000),
    "cup": Task("control_suite:CupCatch-v0", 25_000),
    "finger": Task("control_suite:FingerSpin-v0", 50_000),
}
RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "no-model": {"model_horizon": 0},
    "one-cached-update": {"cached_updates": 1},
    "one-reward-map": {"reward_maps": 1},
    "no-priority": {"reward_priority": 0},
    "no-recency": {"recency": 0},
    "no-slow-encoder": {"encoder_tau": 1},
    "no-slowdown": {"encoder_slowdown": 0},
    "no-lookahead": {"reward_lookahead": 0},
    "lower-critic": {"pessimism": 1},
    "no-whitening": {"whiten": False},
    "no-history": {"action_history": 0},
    "no-weight-decay": {"weight_decay": 0},
    "no-temperature-cap": {"temperature_cap": 0},
    "no-landmarks": {"landmarks": 0},
    "one-step": {"n_step": 1},
    "white-noise": {"noise_correlation": 0},
    "keypoints": {"encoder": "keypoints"},
}


def _shifted(frame: np.ndarray) -> np.ndarray:
    """Move the camera by 3% of the frame along both axes."""
    down, right = (round(0.03 * side) for side in frame.shape[:2])
    return np.pad(frame, [(down, 0), (right, 0), (0, 0)], "edge")[:-down, :-right]


DISTURBANCES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "darker": lambda frame: (frame * 0.7).astype(np.uint8),
    "brighter": lambda frame: np.minimum(frame * 1.3, 255).astype(np.uint8),
    "moved": _shifted,
}


def train(recipe: str, task_name: str, seed: int, steps: int | None = None) -> Result:
    """Train once, and return each episode's last step and return, with the summary figures."""
    os.environ.setdefault("MUJOCO_GL", "osmesa")
    os.environ.setdefault("LP_NUM_THREADS", "0")
    from robolearn.learn.device import prepare_process

    prepare_process(threads=1)
    tune_allocator()
    task, began, episodes, skill = TASKS[task_name], time.process_time(), [], None
    learner = StableBaselines(task, seed) if recipe == "sb3" else Robolearn(recipe, task, seed)
    for step, earned in learner.episodes():
        episodes.append((step, round(earned, 4)))
        recent = [earned for _, earned in episodes[-10:]]
        if task.goal is not None and first_skilled(recent, task.goal) is not None:
            skill = step
        if skill or step >= (steps or task.steps):
            break
    result = {"steps_to_skill": skill, "cpu_seconds": round(time.process_time() - began)}
    result["evaluation"] = learner.evaluate()
    if task_name == "clutter":
        result |= {name: learner.evaluate(change) for name, change in DISTURBANCES.items()}
    return result | {"episodes": episodes}


class Robolearn:
    def __init__(self, recipe: str, task: Task, seed: int) -> None:
        from lockstep import LockstepTrainer

        tuning = dict(RECIPES[recipe]) if recipe in RECIPES else read_settings(recipe.split(","))
        algo = tuning.pop("algo", "sac-rad")
        self._trainer = LockstepTrainer(algo, f"gym:{task.environment}", seed, **tuning)

    def episodes(self) -> Iterator[tuple[int, float]]:
        while True:
            self._trainer.train(self._trainer.steps + 1)
            yield self._trainer.steps, self._trainer.last_return

    def evaluate(self, change: Callable[[np.ndarray], np.ndarray] = lambda frame: frame) -> float:
        """Return the mean of ten episodes with no exploration, in which `change` alters frames."""
        from lockstep import mean_return

        policy = self._trainer.policy()
        observe = policy.observe

        def disturbed(memory: Any, step: Any) -> Any:
            frames = {name: change(step.observation[name]) for name in policy.spec.cameras}
            return observe(memory, replace(step, observation={**step.observation, **frames}))

        policy.observe = disturbed
        return round(mean_return(self._trainer.robot, policy, episodes=10), 3)


class StableBaselines:
    """Its SAC with its own defaults, but with our image size, frame stack and warm-up.

    It updates once in a few steps, which gives it about as much computing time for each as we take.
    """

    BATCH_SIZE, STEPS_PER_UPDATE = 32, 2

    def __init__(self, task: Task, seed: int) -> None:
        import gymnasium
        from stable_baselines3 import SAC
        from stable_baselines3.common.monitor import Monitor

        from robolearn.core.spec import Image
        from robolearn.data.preprocessing import fit, shrink

        env = gymnasium.make(task.environment)
        space, wrappers = env.observation_space, gymnasium.wrappers
        has_state = isinstance(space, gymnasium.spaces.Dict)
        small = fit(Image(*(space["image"] if has_state else space).shape), 48)
        frames = gymnasium.spaces.Box(0, 255, small.shape, np.uint8)
        if has_state:
            env = wrappers.TransformObservation(
                env,
                lambda seen: seen | {"image": shrink(seen["image"], small)},
                gymnasium.spaces.Dict(image=frames, joints=space["joints"]),
            )
        else:
            env = wrappers.TransformObservation(env, lambda seen: shrink(seen, small), frames)
            stacked = gymnasium.spaces.Box(0, 255, (*small.shape[:2], 6), np.uint8)
            env = wrappers.FrameStackObservation(env, 2)
            env = wrappers.TransformObservation(env, lambda two: np.concatenate(two, 2), stacked)
        self._env = Monitor(env)
        self._agent = SAC(
            "MultiInputPolicy" if has_state else "CnnPolicy",
            self._env,
            buffer_size=task.steps,
            learning_starts=200,
            batch_size=self.BATCH_SIZE,
            train_freq=self.STEPS_PER_UPDATE,
            seed=seed,
        )

    def episodes(self) -> Iterator[tuple[int, float]]:
        for count in itertools.count():
            while len(self._env.episode_returns) <= count:
                self._agent.learn(20, reset_num_timesteps=False)
            yield sum(self._env.episode_lengths[: count + 1]), self._env.episode_returns[count]

    def evaluate(self, change: Callable[[np.ndarray], np.ndarray] | None = None) -> float | None:
        from stable_baselines3.common.evaluation import evaluate_policy

        return None if change else round(float(evaluate_policy(self._agent, self._env)[0]), 3)


def draw(path: Path, results: dict[str, dict[str, list[Result]]]) -> None:
    """Draw each recipe's median over seeds, in a band from its worst seed to its best."""
    from matplotlib.figure import Figure

    columns = min(4, len(results))
    rows = math.ceil(len(results) / columns)
    figure = Figure((3.2 * columns, 2.6 * rows + 0.5), dpi=100, layout="constrained")
    recipes = list(dict.fromkeys(recipe for runs in results.values() for recipe in runs))
    lines = {}
    for place, (task, by_recipe) in enumerate(results.items(), 1):
        axes = figure.add_subplot(rows, columns, place, title=task, xlabel="steps")
        for recipe, runs in by_recipe.items():
            grid = np.linspace(0, max(run["episodes"][-1][0] for run in runs), 100)
            curves = [np.interp(grid, *_smoothed(run["episodes"])) for run in runs]
            low, middle, high = np.quantile(curves, [0, 0.5, 1], axis=0)
            colour = f"C{recipes.index(recipe) % 10}"
            [lines[recipe]] = axes.plot(grid, middle, color=colour)
            axes.fill_between(grid, low, high, color=colour, alpha=0.2, linewidth=0)
        if (goal := TASKS[task].goal) is not None:
            axes.axhline(goal, color="grey", linestyle="--", linewidth=1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("mean return of ten episodes", size="medium")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path)


def _smoothed(episodes: list[tuple[int, float]]) -> tuple[np.ndarray, list[float]]:
    steps, returns = np.transpose(episodes)
    return steps, [returns[max(0, end - 9) : end + 1].mean() for end in range(len(returns))]


def summarise(runs: list[Result]) -> Result:
    keys = [key for key in runs[0] if key != "episodes"]
    median = statistics.median(run["steps_to_skill"] or math.inf for run in runs)
    summary = {"median_steps_to_skill": median if median < math.inf else None}
    return summary | {key: [run[key] for run in runs] for key in keys}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--recipes", nargs="+", default=["default"])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["reach", "clutter", "marker"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--steps", type=int, help="stop sooner than each task would")
    parser.add_argument("--jobs", type=int, default=usable_cores())
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    budget = f".{args.steps}" if args.steps else ""
    files = {
        (recipe, task, seed): args.folder / f"{recipe}.{task}.{seed}{budget}.json"
        for seed, task, recipe in itertools.product(args.seeds, args.tasks, args.recipes)
    }
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.jobs, context, max_tasks_per_child=1) as pool:
        left = {run: file for run, file in files.items() if not file.exists()}
        futures = {pool.submit(train, *run, args.steps): file for run, file in left.items()}
        for future in as_completed(futures):
            futures[future].write_text(json.dumps(future.result()))
    results: dict[str, dict[str, list[Result]]] = {task: {} for task in args.tasks}
    for (recipe, task, _), file in files.items():
        results[task].setdefault(recipe, []).append(json.loads(file.read_text()))
    for task, by_recipe in results.items():
        for recipe, runs in by_recipe.items():
            report(task=task, recipe=recipe, seeds=args.seeds, **summarise(runs))
    draw(args.folder / "curves.png", results)


if __name__ == "__main__":
    main()
