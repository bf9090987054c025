"""Settings of the learner. Each algorithm adds its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from robolearn.algos.registry import BUILT_IN, find_algorithm, read_preset
from robolearn.core.compatibility import AcceptSettings
from robolearn.core.settings import Count, Natural, Positive, Seed, Settings, as_list
from robolearn.wire.endpoint import DEFAULT_LEARNER, ListenerSettings

Schedule = Literal["free", "paired", "inline"]


def _built_in_in_any_case(name: str) -> str:
    return name.lower() if name.lower() in BUILT_IN else name


class ComputeSettings(Settings):
    """What is learned with, and on what."""

    algo: Annotated[str, AfterValidator(_built_in_in_any_case)] = "sac-rad"
    """sac-rad, ddpg, ppo, dppo, trpo, a3c, acer, spiral, or your own module:Class."""
    preset: str | None = None
    """Settings to start from, such as paper. By default they suit the robot and the device."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to train. auto takes a GPU if torch can run on one."""
    threads: Count | None = None
    """CPU threads for training. The default leaves one core to the robot and the server."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """What the large products are done in. auto takes bfloat16 where that is faster."""


class LearningSettings(AcceptSettings, ComputeSettings):
    """Those that `train` takes too."""

    demos: Annotated[list[str], BeforeValidator(as_list)] = Field([])
    """Recordings, or any runs. Half of each batch is drawn from them and from takeovers."""
    schedule: Schedule = "free"
    """Update as often as allowed; once a step; or once a step, with each answer waiting for it."""
    checkpoint_seconds: Positive = 60.0
    """Seconds between checkpoints."""
    checkpoint_steps: Count | None = None
    """Also write one whenever the run has taken this many more steps."""
    keep_checkpoints: Count = 5
    """How many of the newest checkpoints to keep, besides the best and any that you renamed."""
    log_gb: Positive | None = None
    """Delete the oldest steps beyond this many GB, but no person's. Default: 20 for a simulator."""


class LearnSettings(ListenerSettings, LearningSettings):
    listen: str = DEFAULT_LEARNER
    """The endpoint that policy servers connect to."""
    seed: Seed | None = None
    """The seed of the networks and of sampling."""
    team_size: Count = 1
    """How many learners average their gradients. Each has a run and servers of its own."""
    team_rank: Natural = 0
    """Which of them this is, from 0. The others take their weights and rates from the first."""
    team_folder: str | None = None
    """A folder that all of them can write to, where they find each other."""


def validated(model: type[ComputeSettings], values: Mapping[str, Any]) -> dict[str, Any]:
    """Check and convert `values`, which may include settings of the algorithm.

    Asking the algorithm imports torch, so that is done only if there are any.
    """
    if model.others(values):
        model = with_algorithm(model, values)
    settings = model.parse(values)
    if settings.algo not in BUILT_IN:
        find_algorithm(settings.algo)
    read_preset(settings.preset, settings.algo)
    return settings.model_dump(mode="json", exclude_unset=True)


def with_algorithm(model: type[ComputeSettings], values: Mapping[str, Any]) -> Any:
    """Return `model` extended by the settings of the algorithm that `values` choose."""
    algorithm = ComputeSettings.parse(ComputeSettings.pick(values)).algo
    return type(model.__name__, (find_algorithm(algorithm).Config, model), {})
