"""The learner's settings, and `robolearn set`, which changes some of them while it runs.

Each algorithm adds settings of its own. Importing this module needs no torch.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol

from pydantic import AfterValidator, BeforeValidator, Field

from robolearn.algos.registry import BUILT_IN, find_algorithm, read_preset
from robolearn.core.compatibility import AcceptSettings
from robolearn.core.errors import InputError
from robolearn.core.plugins import suggestion
from robolearn.core.settings import LIVE, Count, Natural, Positive, Seed, Settings, as_list
from robolearn.wire.endpoint import DEFAULT_LEARNER, ListenerSettings

if TYPE_CHECKING:
    from robolearn.algos.base import AlgorithmSettings
    from robolearn.data.run import Run
    from robolearn.telemetry.events import EventWriter

log = logging.getLogger(__name__)

Schedule = Literal["free", "paired", "inline"]


def _lower_if_built_in(name: str) -> str:
    return name.lower() if name.lower() in BUILT_IN else name


class ComputeSettings(Settings):
    """The algorithm, and the hardware that it trains on."""

    algo: Annotated[str, AfterValidator(_lower_if_built_in)] = "sac-rad"
    """The algorithm: sac-rad, ddpg, ppo, dppo, trpo, a3c, acer, spiral, or your module:Class."""
    preset: str | None = None
    """Hyperparameters to start from, such as paper. The defaults suit the robot and the device."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """Where to train. auto takes an NVIDIA GPU if torch can run on one. mps is a Mac's GPU."""
    threads: Count | None = None
    """CPU threads for training. The default leaves one core to the robot and the server."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of convolutions and hidden layers. auto takes bfloat16 where it is faster."""


class LearningSettings(AcceptSettings, ComputeSettings):
    """The settings that `learn` and `train` share."""

    demos: Annotated[list[str], BeforeValidator(as_list)] = Field([])
    """Demonstrations: recordings or runs. They and interventions (takeovers) fill half a batch."""
    schedule: Schedule = "free"
    """free follows --updates-per-step, paired updates once a step, and inline also waits for it."""
    checkpoint_seconds: Positive = 60.0
    """Seconds between checkpoints."""
    checkpoint_steps: Count | None = None
    """Also write a checkpoint whenever the run has taken this many more steps."""
    keep_checkpoints: Count = 5
    """How many of the newest checkpoints to keep, besides the best and any that you renamed."""
    log_gb: Positive | None = None
    """Delete the oldest steps beyond this many GB, except a person's. Simulators default to 20."""


class LearnSettings(ListenerSettings, LearningSettings):
    listen: str = DEFAULT_LEARNER
    """The endpoint that policy servers connect to."""
    seed: Seed | None = None
    """The random seed for the networks' initial weights and for sampling."""
    team_size: Count = 1
    """The number of data-parallel learners (the world size). Each has its own run and servers."""
    team_rank: Natural = 0
    """This learner's rank, from 0. The others take their weights and settings from rank 0."""
    team_folder: str | None = None
    """The rendezvous folder, where the learners find each other. All of them write to it."""


def validated(model: type[ComputeSettings], values: Mapping[str, Any]) -> dict[str, Any]:
    """Check and convert `values`, which may include settings of the algorithm.

    Looking up the algorithm imports torch, so that is done only if there are any such settings.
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


class Tunable(Protocol):
    """What `Tuner` needs of the trainer."""

    config: AlgorithmSettings

    @property
    def updates(self) -> int: ...


class Tuner:
    """Handles `robolearn set`. It applies all of a command's changes or none, and saves them."""

    def __init__(self, run: Run, trainer: Tunable, events: EventWriter) -> None:
        self._run, self._trainer, self._events = run, trainer, events
        self.tuned: dict[str, Any] = {}

    def __call__(self, verb: str, argument: str) -> str:
        if verb != "set":
            raise InputError(f"A learner cannot '{verb}'", "Use set")
        old, asked = self._trainer.config, json.loads(argument)
        fields = type(old).model_fields
        live = [key for key, field in fields.items() if LIVE in field.metadata]
        for key in asked.keys() - live:
            raise InputError(
                f"'{key}' cannot change while the learner runs"
                if key in fields
                else f"This learner has no setting '{key}'{suggestion(key, live)}",
                f"These can be set: {', '.join(live)}",
            )
        new = old.parse(old.model_dump() | asked)
        changes = new.model_dump(mode="json", include=set(asked))
        self._run.save_settings(self._run.settings() | changes)
        self._trainer.config, self.tuned = new, self.tuned | changes
        before = old.model_dump(mode="json", include=set(asked))
        self._events.emit("set", updates=self._trainer.updates, settings=changes, before=before)
        summary = ", ".join(
            f"{key} from {before[key]} to {value}" for key, value in changes.items()
        )
        log.info("set %s", summary)
        return f"set {summary}"
