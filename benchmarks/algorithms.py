"""Steps and seconds until each algorithm passes its gate, beside Stable-Baselines3.

    python benchmarks/algorithms.py [--only ppo acer] [--whole] [--baseline]

Ours train through `robolearn train` in lockstep with default settings. The baseline needs
`pip install stable-baselines3 sb3-contrib`. Either is held to the same twenty episodes without
noise, at regular marks, and trains on one core. Seconds run from the first step to the checkpoint
that passed.
"""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from bench import report, scratch

import robolearn
from robolearn.data.run import Run

EPISODES, FIRST_SEED = 20, 1000
CORES = sorted(os.sched_getaffinity(0))


class Gate(NamedTuple):
    algo: str
    robot: str
    goal: float
    budget: int
    mark: int


PENDULUM, CARTPOLE = ("gym:Pendulum-v1", -250), ("gym:CartPole-v1", 475)
GATES = [
    Gate("sac-rad", *PENDULUM, 20_000, 1000),
    Gate("ddpg", *PENDULUM, 30_000, 1000),
    *(Gate(algo, *PENDULUM, 200_000, 4000) for algo in ("ppo", "dppo", "trpo")),
    Gate("a3c", *PENDULUM, 2_000_000, 4000),
    *(Gate(algo, *CARTPOLE, 150_000, 4000) for algo in ("ppo", "dppo", "trpo", "a3c", "acer")),
]


def ours(gate: Gate, seed: int, lag: int, whole: bool) -> dict[str, Any]:
    """The services inherit the first core. This process then moves to the last, to evaluate."""
    os.sched_setaffinity(0, CORES[:1])
    robot = {"robot": gate.robot, "pace": "lockstep"}
    found: dict[str, Any] = {}
    with scratch() as (folder, _):
        run, began = Run(folder / "run"), None

        def score(ref: str) -> float:
            result = robolearn.evaluate(ref, episodes=EPISODES, seed=FIRST_SEED, **robot)
            return round(result["mean_return"], 1)

        def watch(event: dict[str, Any]) -> bool:
            nonlocal began
            if event["kind"] == "episode" and began is None:
                began = event["time"] - event["seconds"]
                os.sched_setaffinity(0, CORES[-1:])
            is_candidate = event["kind"] == "checkpoint" and began and not found
            if is_candidate and (earned := score(f"{run}@{event['steps']}")) >= gate.goal:
                seconds = round(event["time"] - began, 1)
                found.update(steps=event["steps"], seconds=seconds, earned=earned)
            return bool(found) and not whole

        marks = {"checkpoint_steps": gate.mark, "checkpoint_seconds": 1e9, "keep_checkpoints": 1000}
        chosen = {"algo": gate.algo, "steps": gate.budget, "seed": seed, "policy_lag": lag}
        status = robolearn.train(
            run.path, callbacks=[watch], quiet=True, threads=1, **robot, **marks, **chosen
        )
        at_end = {"final_steps": status["steps"], "final": score(str(run))} if whole else {}
    return found | at_end | {key: status[key] for key in ("lag", "dropped_share")}


def baseline(gate: Gate, seed: int) -> dict[str, Any]:
    """The time of its evaluations is left out."""
    import gymnasium
    import torch
    from stable_baselines3.common.callbacks import BaseCallback

    torch.set_num_threads(1)
    budget = min(gate.budget, 1_000_000)  # the Zoo's longest, over which its rates fade
    gate = gate._replace(budget=budget, mark=max(gate.mark, budget // 50))
    name = gate.robot.removeprefix("gym:")
    model, env = _baseline_model(gate.algo, name, seed), gymnasium.make(name)
    found: dict[str, Any] = {}

    def episode(seed: int) -> float:
        observation, earned, over = env.reset(seed=seed)[0], 0.0, False
        while not over:
            if normaliser := model.get_vec_normalize_env():
                observation = normaliser.normalize_obs(observation)
            action = model.predict(observation, deterministic=True)[0]
            observation, reward, *endings, _ = env.step(action)
            earned, over = earned + float(reward), any(endings)
        return earned

    class Watch(BaseCallback):
        seconds, since, next_mark = 0.0, time.monotonic(), gate.mark

        def _on_step(self) -> bool:
            if self.num_timesteps >= self.next_mark:
                self.seconds += time.monotonic() - self.since
                earned = sum(episode(FIRST_SEED + i) for i in range(EPISODES)) / EPISODES
                if earned >= gate.goal:
                    seconds, earned = round(self.seconds, 1), round(earned, 1)
                    found.update(steps=self.num_timesteps, seconds=seconds, earned=earned)
                self.since, self.next_mark = time.monotonic(), self.next_mark + gate.mark
            return not found

    model.learn(gate.budget, Watch())
    return found


def _baseline_model(algo: str, name: str, seed: int) -> Any:
    """The RL Baselines3 Zoo's settings for this task, except that DDPG warms up as long as ours."""
    import numpy as np
    from sb3_contrib import TRPO
    from stable_baselines3 import A2C, DDPG, PPO, SAC
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.noise import NormalActionNoise
    from stable_baselines3.common.vec_env import VecNormalize

    def made(kind: Any, copies: int, normalise: bool = False, **settings: Any) -> Any:
        env = make_vec_env(name, copies, seed)
        env = VecNormalize(env, gamma=settings["gamma"]) if normalise else env
        return kind("MlpPolicy", env, seed=seed, **settings)

    def fading(start: float) -> Callable[[float], float]:
        return lambda remaining: remaining * start

    smooth = {"gamma": 0.9, "use_sde": True, "sde_sample_freq": 4, "n_steps": 1024}
    match algo, name.partition("-")[0]:
        case "sac-rad", _:
            return made(SAC, 1, learning_rate=1e-3)
        case "ddpg", _:
            noise = NormalActionNoise(np.zeros(1), np.full(1, 0.1))
            return made(DDPG, 1, gamma=0.98, action_noise=noise, learning_starts=1000)
        case "ppo", "Pendulum":
            return made(PPO, 4, **smooth, learning_rate=1e-3)
        case "trpo", "Pendulum":
            return made(TRPO, 2, **smooth, n_critic_updates=15)
        case "a3c", "Pendulum":
            shape = {"policy_kwargs": {"log_std_init": -2, "ortho_init": False}, "use_sde": True}
            rule = {"gamma": 0.9, "gae_lambda": 0.9, "vf_coef": 0.4, "n_steps": 8}
            return made(A2C, 8, normalise=True, learning_rate=fading(7e-4), **shape, **rule)
        case "ppo", _:
            rule = {"gamma": 0.98, "gae_lambda": 0.8, "clip_range": fading(0.2), "n_epochs": 20}
            return made(PPO, 8, n_steps=32, batch_size=256, learning_rate=fading(1e-3), **rule)
        case "trpo", _:
            rule = {"gae_lambda": 0.98, "cg_damping": 1e-3, "n_critic_updates": 20}
            return made(TRPO, 2, n_steps=512, batch_size=512, **rule)
    return made(A2C, 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="algorithms, or robots such as gym:CartPole-v1")
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--lagged-seeds", nargs="*", type=int, default=[3])
    parser.add_argument("--whole", action="store_true", help="go on to the end of the budget")
    parser.add_argument("--baseline", action="store_true")
    args = parser.parse_args()
    for gate in GATES:
        if args.only and not {gate.algo, gate.robot} & set(args.only):
            continue
        what = {"algo": gate.algo, "robot": gate.robot}
        if not args.baseline:
            for seed, lag in [*((s, 0) for s in args.seeds), *((s, 2) for s in args.lagged_seeds)]:
                report(**what, seed=seed, held_back=lag, **ours(gate, seed, lag, args.whole))
        elif gate.algo not in ("dppo", "acer"):  # it has neither
            for seed in args.seeds:
                report(**what, seed=seed, baseline=True, **baseline(gate, seed))


if __name__ == "__main__":
    main()
