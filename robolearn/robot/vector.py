"""A Gymnasium vector environment as several robots, in one process.

Each copy looks like an ordinary environment, and gets the usual control loop and guard on a thread
of its own. A copy's `step` returns once all have called theirs.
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
from robolearn.robot.gym import GymRobot, explaining_errors, unbatch_info
from robolearn.robot.old_gym import ApiCheck
from robolearn.robot.settings import DriverSettings


class _Reset(NamedTuple):
    seed: int | None
    options: dict[str, Any] | None


class SubEnv(gymnasium.Env[Any, Any]):
    """One copy, which passes its calls to the thread that owns the vector environment."""

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self.spec, self.metadata = env.spec, env.metadata
        first = getattr(env.unwrapped, "envs", [env])[0]
        self.dt = getattr(first.unwrapped, "dt", None)
        self.requests: SimpleQueue[Any] = SimpleQueue()  # a reset, an action, or None to leave
        self.replies: SimpleQueue[Any] = SimpleQueue()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._request(_Reset(seed, options)), {}

    def step(self, action: Any) -> Any:
        return self._request(action)

    def close(self) -> None:
        self.requests.put(None)

    def _request(self, request: Any) -> Any:
        self.requests.put(request)
        if isinstance(reply := self.replies.get(), Exception):
            raise reply
        return reply


class Vector:
    """Collects the copies' requests, and steps the vector environment once for all of them.

    In every autoreset mode, an episode ends on its true last observation, and a step that only
    resets a copy is never taken for a transition.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self._env, self.close = env, env.close
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.copies = [SubEnv(env) for _ in range(env.num_envs)]
        self._actions = [env.single_action_space.sample()] * env.num_envs  # Idle copies repeat.
        self._first_observations: dict[int, Any] = {}  # of episodes that have had no step yet
        self._ended: set[int] = set()  # the copies that still need a reset

    @classmethod
    def make(cls, settings: DriverSettings, count: int) -> Vector:
        """Use the environment's own vectorised form, if it has one and the settings allow it."""
        name, arguments = settings.robot[len("gym:") :], read_assignments(settings.env_arg)
        with explaining_errors(name, settings):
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
        """Serve the copies until all are closed. Only this thread uses the environment."""
        present, requests = set(range(len(self.copies))), dict[int, Any]()
        while present:
            for index in present - requests.keys():
                requests[index] = self.copies[index].requests.get()
                if requests[index] is None:
                    present.remove(index)
                    del requests[index]
            try:
                replies = self._serve(requests) if requests else {}
            except Exception as error:
                replies = dict.fromkeys(requests, error)
            for index, reply in replies.items():
                del requests[index]
                self.copies[index].replies.put(reply)

    def _serve(self, requests: dict[int, Any]) -> dict[int, Any]:
        resets = {index: each for index, each in requests.items() if isinstance(each, _Reset)}
        if ready := resets.keys() & self._first_observations.keys():
            return {index: self._first_observations.pop(index) for index in ready}
        if resets and self._mode is AutoresetMode.DISABLED:
            self._reset(set(resets), resets[min(resets)])
        elif len(resets) == len(requests) and not self._ended & resets.keys():
            self._reset(set(range(len(self.copies))), resets[min(resets)])
        else:  # A copy that wants a reset idles until the environment gives it one.
            return self._step({i: action for i, action in requests.items() if i not in resets})
        return {}

    def _reset(self, which: set[int], reset: _Reset) -> None:
        options = dict(reset.options or {})
        if len(which) < len(self.copies):
            options["reset_mask"] = np.isin(range(len(self.copies)), list(which))
        observations = self._split(self._env.reset(seed=reset.seed, options=options or None)[0])
        self._first_observations |= {index: observations[index] for index in which}
        self._ended -= which

    def _step(self, actions: dict[int, Any]) -> dict[int, Any]:
        if self._ended and self._mode is AutoresetMode.DISABLED:  # Their loops have ended.
            self._reset(set(self._ended), _Reset(None, None))
        for index, action in actions.items():
            self._actions[index] = action
        space = self._env.single_action_space
        empty: Any = create_empty_array(space, len(self.copies))
        batch = concatenate(space, self._actions, empty)
        stacked, rewards, terminated, truncated, infos = self._env.step(batch)
        observations = self._split(stacked)
        self._first_observations = {index: observations[index] for index in self._ended}
        self._ended = set()
        replies = {}
        for i, observation in enumerate(observations):
            is_last, info = terminated[i] or truncated[i], infos
            if is_last and self._mode is AutoresetMode.SAME_STEP:
                self._first_observations[i] = observation
                observation, info = infos["final_obs"][i], infos.get("final_info", {})
            elif is_last:
                self._ended.add(i)
            replies[i] = observation, rewards[i], terminated[i], truncated[i], unbatch_info(info, i)
        return {index: replies[index] for index in actions}

    def _split(self, observations: Any) -> list[Any]:
        """Split a batch, and copy it, because the environment may reuse its arrays."""
        return list(iterate(self._env.observation_space, copy.deepcopy(observations)))
