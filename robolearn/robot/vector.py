"""A Gymnasium vector environment as several robots, in one process.

Each copy looks like an ordinary environment, and gets the usual control loop and guard on a thread
of its own. A copy's `step` returns once all have asked for theirs.
"""

from __future__ import annotations

import copy
import importlib
from queue import SimpleQueue
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from robolearn.core.errors import InputError
from robolearn.core.settings import read_assignments
from robolearn.robot.gym import GymRobot, making, one_copy
from robolearn.robot.old_gym import ApiCheck
from robolearn.robot.settings import DriverSettings


class _Reset(NamedTuple):
    seed: int | None
    options: dict[str, Any] | None


class Copy(gymnasium.Env[Any, Any]):
    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self.spec, self.metadata = env.spec, env.metadata
        first = getattr(env.unwrapped, "envs", [env])[0]
        self.dt = getattr(first.unwrapped, "dt", None)
        self.requests: SimpleQueue[Any] = SimpleQueue()  # a reset, an action, or None to leave
        self.replies: SimpleQueue[Any] = SimpleQueue()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._ask(_Reset(seed, options)), {}

    def step(self, action: Any) -> Any:
        return self._ask(action)

    def close(self) -> None:
        self.requests.put(None)

    def _ask(self, request: Any) -> Any:
        self.requests.put(request)
        if isinstance(reply := self.replies.get(), Exception):
            raise reply
        return reply


class Vector:
    """Whatever the autoreset mode, an episode ends on its true last observation, and the step
    that only resets a copy is never taken for a transition.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self._env, self.close = env, env.close
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.copies = [Copy(env) for _ in range(env.num_envs)]
        self._actions = [env.single_action_space.sample()] * env.num_envs  # idle ones repeat theirs
        self._begun: dict[int, Any] = {}  # the first observations of episodes with no step yet
        self._ended: set[int] = set()  # and not reset yet

    @classmethod
    def make(cls, settings: DriverSettings, count: int) -> Vector:
        """Take the environment's own vector form if it has one, unless a setting needs more."""
        name, arguments = settings.robot[len("gym:") :], read_assignments(settings.env_arg)
        with making(name, settings):
            module, _, plain_name = name.rpartition(":")
            if module:
                importlib.import_module(module)
            known = gymnasium.registry.get(plain_name)
            is_plain = not (arguments or settings.reset_option or settings.episode_steps)
            if not (known and known.vector_entry_point and (is_plain or not known.entry_point)):
                how = {"autoreset_mode": AutoresetMode.DISABLED}
                arguments |= {"vectorization_mode": "sync", "vector_kwargs": how}
                arguments |= {"disable_env_checker": True, "wrappers": [ApiCheck]}
            vector = cls(gymnasium.make_vec(name, count, **arguments))
        if settings.reset_option and vector._mode is not AutoresetMode.DISABLED:
            vector.close()
            raise InputError(f"'{name}' resets itself, so it takes no --reset-option", "Omit it")
        return vector

    def robots(self, settings: DriverSettings) -> list[GymRobot]:
        return [GymRobot(each, settings) for each in self.copies]

    def run(self) -> None:
        """Serve the copies until all are closed. An environment is used by this thread alone."""
        present, asked = set(range(len(self.copies))), dict[int, Any]()
        while present:
            for index in present - asked.keys():
                asked[index] = self.copies[index].requests.get()
                if asked[index] is None:
                    present.remove(index)
                    del asked[index]
            try:
                replies = self._turn(asked) if asked else {}
            except Exception as error:
                replies = dict.fromkeys(asked, error)
            for index, reply in replies.items():
                del asked[index]
                self.copies[index].replies.put(reply)

    def _turn(self, asked: dict[int, Any]) -> dict[int, Any]:
        resets = {index: each for index, each in asked.items() if isinstance(each, _Reset)}
        if ready := resets.keys() & self._begun.keys():
            return {index: self._begun.pop(index) for index in ready}
        if resets and self._mode is AutoresetMode.DISABLED:
            self._reset(set(resets), resets[min(resets)])
        elif len(resets) == len(asked) and not self._ended & resets.keys():
            self._reset(set(range(len(self.copies))), resets[min(resets)])
        else:  # one that wants a reset idles until the environment gives it one
            return self._step({i: action for i, action in asked.items() if i not in resets})
        return {}

    def _reset(self, which: set[int], reset: _Reset) -> None:
        options = dict(reset.options or {})
        if len(which) < len(self.copies):
            options["reset_mask"] = np.isin(range(len(self.copies)), list(which))
        seen = self._split(self._env.reset(seed=reset.seed, options=options or None)[0])
        self._begun |= {index: seen[index] for index in which}
        self._ended -= which

    def _step(self, actions: dict[int, Any]) -> dict[int, Any]:
        if self._ended and self._mode is AutoresetMode.DISABLED:  # their loops have left
            self._reset(set(self._ended), _Reset(None, None))
        for index, action in actions.items():
            self._actions[index] = action
        space = self._env.single_action_space
        empty: Any = create_empty_array(space, len(self.copies))
        batch = concatenate(space, self._actions, empty)
        observations, rewards, terminated, truncated, infos = self._env.step(batch)
        seen = self._split(observations)
        self._begun, self._ended = {index: seen[index] for index in self._ended}, set()
        told = [infos] * len(seen)
        for index in np.flatnonzero(np.logical_or(terminated, truncated)).tolist():
            if self._mode is AutoresetMode.SAME_STEP:
                self._begun[index], seen[index] = seen[index], infos["final_obs"][index]
                told[index] = infos.get("final_info", {})
            else:
                self._ended.add(index)
        return {
            i: (seen[i], rewards[i], terminated[i], truncated[i], one_copy(told[i], i))
            for i in actions
        }

    def _split(self, observations: Any) -> list[Any]:
        """The environment may write into the same arrays again."""
        return list(iterate(self._env.observation_space, copy.deepcopy(observations)))
