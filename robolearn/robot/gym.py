"""Any Gymnasium environment as a robot."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np

from robolearn.core import plugins
from robolearn.core.errors import InputError, describe
from robolearn.core.interfaces import Reading, Robot
from robolearn.core.settings import read_assignments
from robolearn.core.spec import Array, Box, Image, Limits, Spec, as_frame
from robolearn.data.preprocessing import fit, shrink
from robolearn.robot.gym_spaces import action_adapter, action_from_env, observation_parts
from robolearn.robot.old_gym import ApiCheck, refuse_if_old
from robolearn.robot.settings import DriverSettings

# These are the keys under which environments report success and interventions in `info`.
_SUCCESS = ("is_success", "success", "succeed")
_SUCCESS_BUTTON = "next.success"  # gym-hil's button, which is False when only the task succeeded
_INTERVENED = ("is_intervention", "intervene_flag")
_HUMAN_ACTION = "intervene_action"  # only there while a person intervenes
_TELEOP_ACTIONS = ("teleop_action", "action_intervention")  # there on every step
_INFO_KEYS = (*_SUCCESS, _SUCCESS_BUTTON, *_INTERVENED, _HUMAN_ACTION, *_TELEOP_ACTIONS)

_RENDER = "render"
_RENDER_REMEDY = "Classic control needs `pip install pygame-ce`, and headless MuJoCo MUJOCO_GL=egl"
_NOMINAL_PERIOD = 1.0  # for lockstep, where nothing waits for it


class GymRobot(Robot):
    """Steps the environment in `apply`, where the tick has time to spare. `read` only reports."""

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        settings: DriverSettings,
        default_period: float | None = None,
    ) -> None:
        self._env, self._hardware = ApiCheck(env), settings.hardware
        period = settings.period or _period(env, settings, default_period)
        if self._hardware and not env.has_wrapper_attr("stop"):
            raise InputError(
                "With --hardware, the environment must be able to stop the machine",
                "Give it a stop() method",
            )
        only_render = settings.render == "only"
        self._parts = [] if only_render else observation_parts(env.observation_space)
        observations = {part.name: part.space for part in self._parts}
        self._camera: Image | None = None
        if settings.render != "off":
            if settings.hardware:
                raise InputError(
                    "--render resets the environment at start-up, before hardware is armed",
                    "Put the camera into the environment's observation",
                )
            self._camera = observations[_RENDER] = self._probe_camera(settings.render_size)
        if len(observations) < len(self._parts) + (self._camera is not None):
            raise InputError("Two observations would have the same name", "Rename one of them")
        action, self._to_env = action_adapter(env.action_space)
        self.spec = Spec(observations, action, period, simulated=True)
        self.skilled_return = env.spec.reward_threshold if env.spec else None
        if isinstance(action, Box):
            middle = np.add(action.low, action.high) / 2
        else:
            middle = np.floor_divide(action.counts, 2)
        # Once the user says what the actions mean, the guard knows better how to hold still.
        described = settings.control or settings.positions or settings.max_speed
        self.limits = Limits(fallback=None if described else middle.tolist())

    @classmethod
    def make(
        cls, name: str, settings: DriverSettings, default_period: float | None, filmed: bool = False
    ) -> GymRobot:
        options = read_assignments(settings.env_arg)
        if filmed or settings.render != "off":
            options["render_mode"] = "rgb_array"
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # Otherwise pygame needs a display.
        with explaining_errors(name, settings):
            env = gymnasium.make(name, disable_env_checker=True, **options)
        try:
            return cls(env, settings, default_period)
        except InputError:
            env.close()
            raise

    def reset(self, seed: int | None, **options: Any) -> Reading:
        self._end_episode()  # The task's time limit may have ended the last one.
        observation, _ = self._env.reset(seed=seed, options=options or None)
        self._reading = Reading(self._observe(observation))
        return self._reading

    def read(self) -> Reading:
        return self._reading

    def apply(self, action: Array) -> Array:
        observation, reward, terminated, truncated, info = self._env.step(self._to_env(action))
        reward = np.asarray(reward).item()
        converted, key = self._observe(observation), _intervention_key(info)
        if key:
            label, space = f"The environment's info['{key}']", self._env.action_space
            action = action_from_env(label, space, self.spec.action, info[key])
        if terminated or truncated:
            self._end_episode()
        success = _reported_success(info)
        self._reading = Reading(
            converted, reward, terminated, truncated, success=success, intervened=bool(key)
        )
        return action

    def stop(self) -> None:
        """Stop hardware. A simulated environment stands still between steps anyway."""
        if self._hardware:
            self._env.get_wrapper_attr("stop")()

    def close(self) -> None:
        self._env.close()

    def _end_episode(self) -> None:
        for part in self._parts:
            if part.scale:
                part.scale.end_episode()

    def _observe(self, observation: Any) -> dict[str, Array]:
        observed = {part.name: part.take(observation) for part in self._parts}
        if self._camera is not None:
            observed[_RENDER] = shrink(self._frame(), self._camera)
        return observed

    def render(self) -> Any:
        with _rendering():
            return self._env.render()

    def _frame(self) -> Array:
        picture: Any = self._env.render()
        return as_frame(picture)

    def _probe_camera(self, size: int) -> Image:
        """Render one frame to find the camera's size."""
        with _rendering():
            self._env.reset()
            return fit(Image(*self._frame().shape), size)


def _reported_success(info: Mapping[str, Any]) -> bool | None:
    reported = [info[key] for key in (_first_key(info, *_SUCCESS), _SUCCESS_BUTTON) if key in info]
    return any(map(bool, reported)) if reported else None


def _intervention_key(info: Mapping[str, Any]) -> str | None:
    """Return the key of the action that a person gave in place of the policy's, if one did."""
    flag = _first_key(info, *_INTERVENED)
    if not (info[flag] if flag else _HUMAN_ACTION in info):
        return None
    if key := _first_key(info, _HUMAN_ACTION, *_TELEOP_ACTIONS):
        return key
    raise InputError(
        f"The environment's info['{flag}'] says that a person took over, but not what they did",
        f"Put the action that ran into info['{_HUMAN_ACTION}']",
    )


def unbatch_info(
    infos: Mapping[str, Any], index: int, keys: Iterable[str] = _INFO_KEYS
) -> dict[str, Any]:
    """Take one copy's values from a vector's infos. The mask `_key` says which have `key`."""
    found = {}
    for key in keys:
        if key in infos and infos.get(f"_{key}", {index: True})[index]:
            value = infos[key]
            is_nested = isinstance(value, Mapping)
            found[key] = unbatch_info(value, index, value) if is_nested else value[index]
    return {key: value for key, value in found.items() if value is not None}


def _first_key(info: Mapping[str, Any], *keys: str) -> str:
    return next((key for key in keys if key in info), "")


@contextmanager
def _rendering() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = f"The environment cannot render an RGB frame ({describe(error)})"
        raise InputError(cause, _RENDER_REMEDY) from error


@contextmanager
def explaining_errors(name: str, settings: DriverSettings) -> Iterator[None]:
    """Turn a failure to make the environment `name` into an error that says what to do."""
    plugins.search_working_directory()
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        refuse_if_old(error, name)
        raise InputError(
            f"Gymnasium cannot make the environment '{name}' ({describe(error)})",
            "Check what --env-arg gives it"
            if settings.env_arg
            else "Check the id; one of your own is gym:module:ID, found on PYTHONPATH",
        ) from error


def _period(env: gymnasium.Env[Any, Any], settings: DriverSettings, default: float | None) -> float:
    if dt := getattr(env.unwrapped, "dt", None):
        return float(dt)
    if fps := env.metadata.get("render_fps"):
        return 1 / float(fps)
    if default or settings.pace == "lockstep":
        return default or _NOMINAL_PERIOD
    raise InputError(
        "The environment has neither `dt` nor `render_fps`, so its period is unknown",
        "Give the seconds per step with --period",
    )
