"""Detects environments that were written for the old `gym` API, and wraps them for Gymnasium."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from gymnasium import spaces

from robolearn.core.errors import InputError

_HOW_TO_WRAP = (
    "Wrap it in a file wrapped.py: import your class, then `from robolearn.robot.old_gym import "
    "register_old_env` and `register_old_env('Wrapped-v0', YourEnv)`. Add `time_limit=STEPS` if "
    "its `done` also stands for running out of time. Then give --robot gym:wrapped:Wrapped-v0"
)
# Gymnasium's own wrappers fail first, so only Python's error messages reveal the old API.
_OLD_API_ERRORS = {
    r"reset\(\) got an unexpected keyword argument '(seed|options)'": (
        "its reset() does not take both seed and options"
    ),
    r"not enough values to unpack \(expected 5, got 4\)": "its step() returns four values",
    r"Gym is incompatible with Gymnasium|must inherit from the gymnasium\.Env": (
        "it is not a gymnasium.Env"
    ),
}


def register_old_env(name: str, make: Callable[..., Any], time_limit: int | None = None) -> None:
    """Register what `make` returns with Gymnasium. `make` gets --env-arg as keywords."""

    def create(render_mode: str | None = None, **arguments: Any) -> OldEnv:
        return OldEnv(make(**arguments), time_limit, render_mode)

    gymnasium.register(name, create)


class OldEnv(gymnasium.Env[Any, Any]):
    """Maps `done` to truncated if the info says so or `time_limit` is up, else to terminated."""

    def __init__(self, env: Any, time_limit: int | None, render_mode: str | None) -> None:
        self._env, self._time_limit, self._steps = env, time_limit, 0
        self.observation_space = _new_space(env.observation_space)
        self.action_space = _new_space(env.action_space)
        known = getattr(env, "metadata", {})
        fps = known.get("render_fps", known.get("video.frames_per_second"))
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps}
        self.render_mode = render_mode

    def __getattr__(self, name: str) -> Any:
        """Pass on attributes such as `dt` and `stop`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._env, name)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self._steps = 0
        arguments: dict[str, Any] = {"options": options} if options else {}
        if self._takes("reset", "seed"):
            arguments["seed"] = seed
        elif seed is not None and hasattr(self._env, "seed"):
            self._env.seed(seed)
        result = self._env.reset(**arguments)
        return result if _has_info(result, self.observation_space) else (result, {})

    def step(self, action: Any) -> Any:
        observation, reward, *ends, info = self._env.step(action)
        self._steps += 1
        timed_out = self._steps == self._time_limit or bool(info.get("TimeLimit.truncated"))
        terminated, truncated = ends if len(ends) == 2 else (ends[0] and not timed_out, False)
        return observation, reward, bool(terminated), bool(truncated or timed_out), info

    def render(self) -> Any:
        mode = {"mode": self.render_mode} if self._takes("render", "mode") else {}
        return self._env.render(**mode)

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()

    def _takes(self, method: str, parameter: str) -> bool:
        innermost = getattr(self._env, "unwrapped", self._env)
        return parameter in inspect.signature(getattr(innermost, method)).parameters


def _new_space(old: Any) -> spaces.Space[Any]:
    if isinstance(old, spaces.Space):
        return old
    match type(old).__name__:
        case "Box":
            return spaces.Box(old.low, old.high, old.shape, old.dtype)
        case "Discrete":
            return spaces.Discrete(old.n, start=getattr(old, "start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(old.nvec)
        case "MultiBinary":
            return spaces.MultiBinary(old.n)
        case "Dict":
            return spaces.Dict([(key, _new_space(child)) for key, child in old.spaces.items()])
        case "Tuple":
            return spaces.Tuple(map(_new_space, old.spaces))
    raise InputError(f"The space {old} is not supported", "Use boxes or discrete values")


class ApiCheck(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Raises a clear error for the old API, which would otherwise fail obscurely later."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        for space in (env.observation_space, env.action_space):
            if type(space).__module__.startswith("gym."):
                raise _old_api_error("its spaces are those of `gym`")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        try:
            result = self.env.reset(seed=seed, options=options)
        except TypeError as error:
            refuse_if_old(error)
            raise
        if not _has_info(result, self.observation_space):
            raise _old_api_error("its reset() returns no info")
        return result

    def step(self, action: Any) -> Any:
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
        except ValueError as error:
            refuse_if_old(error)
            raise
        # A vector environment cannot batch one copy's None with another's value.
        info = {key: value for key, value in info.items() if value is not None}
        return observation, reward, terminated, truncated, info


def refuse_if_old(error: Exception, name: str = "") -> None:
    """Raise an error that names the old API, if that is why making or calling `name` failed."""
    for pattern, reason in _OLD_API_ERRORS.items():
        if re.search(pattern, str(error)):
            raise _old_api_error(reason) from error
    if isinstance(error, gymnasium.error.UnregisteredEnv) and "gym.envs" in sys.modules:
        registry, plain_name = sys.modules["gym.envs"].registry, name.rpartition(":")[2]
        if plain_name in getattr(registry, "env_specs", registry):
            make = f"lambda: gym.make('{plain_name}')"
            raise _old_api_error("it is registered with `gym`", make) from error


def _old_api_error(reason: str, make: str = "YourEnv") -> InputError:
    cause = f"The environment has the old `gym` API, and not Gymnasium's: {reason}"
    return InputError(cause, _HOW_TO_WRAP.replace("YourEnv", make))


def _has_info(result: Any, space: spaces.Space[Any]) -> bool:
    """Whether reset() gave an observation and its info. An observation may be a pair itself."""
    if not (isinstance(result, tuple | list) and len(result) == 2):
        return False
    if isinstance(space, spaces.Tuple) and len(space) == 2 and isinstance(space[1], spaces.Dict):
        return not (isinstance(result[1], Mapping) and result[1].keys() == space[1].keys())
    return isinstance(result[1], Mapping | None)
