"""A MuJoCo task from pixels, beside Stable-Baselines3's SAC at equal wall time.

python benchmarks/physics.py reacher|pole [--seconds 300] [--seeds 0 1] [--picture FILE.png]

Needs `pip install stable-baselines3 mujoco imageio` and Debian's libosmesa6. The two run at
once, each held to one core with its simulator, and each steps that as fast as it can.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from bench import report, scratch

from robolearn.telemetry.events import Event
from robolearn.telemetry.plots import draw_curves
from robolearn.tools.bench import train_to_skill

# Each with its goal, and the frames that robolearn stacks for it. Reacher's goal is Gymnasium's.
TASKS = {
    "reacher": ("other_tasks:PixelReacher-v0", -3.75, 1),
    "pole": ("other_tasks:PixelPole-v0", 190, 3),
}


def robolearn(task: str, core: int, seconds: float, seed: int) -> list[Event]:
    os.sched_setaffinity(0, {core})
    values = {
        "robot": f"gym:{TASKS[task][0]}",
        "pace": "lockstep",
        "seconds": seconds,
        "seed": seed,
    }
    with scratch():
        return train_to_skill(values, math.inf).episodes


def sb3(task: str, core: int, seconds: float, seed: int) -> list[Event]:
    """Its defaults, but with our frame stack, batch size and allocator."""
    os.sched_setaffinity(0, {core})
    import gymnasium
    import torch
    from stable_baselines3 import SAC
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

    from robolearn.core.platform import tune_allocator

    torch.set_num_threads(1)
    tune_allocator()
    name, _, stack = TASKS[task]
    monitor = Monitor(gymnasium.make(name))
    env = VecFrameStack(DummyVecEnv([lambda: monitor]), stack)
    policy = "CnnPolicy" if monitor.observation_space.shape else "MultiInputPolicy"
    agent = SAC(policy, env, buffer_size=50_000, batch_size=64, seed=seed)
    began = monitor.t_start = time.time()
    agent.learn(10**9, lambda *_: time.time() - began < seconds)
    env.close()
    ends = zip(monitor.episode_times, monitor.episode_returns, strict=True)
    return [{"seconds": at, "return": earned} for at, earned in ends]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--picture", type=Path)
    args = parser.parse_args()
    cores, curves = sorted(os.sched_getaffinity(0)), {}
    for seed in args.seeds:
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            runs = {
                learner.__name__: pool.submit(learner, args.task, core, args.seconds, seed)
                for learner, core in ((robolearn, cores[0]), (sb3, cores[-1]))
            }
        for name, run in runs.items():
            curves[f"{name}, seed {seed}"] = run.result()
            returns = [episode["return"] for episode in run.result()]
            last = round(statistics.mean(returns[-20:]), 1)
            report(learner=name, seed=seed, episodes=len(returns), mean_of_last_twenty=last)
    if args.picture:
        name, goal, _ = TASKS[args.task]
        draw_curves(args.picture, f"{name.partition(':')[2]}: return", curves, goal)


if __name__ == "__main__":
    main()
