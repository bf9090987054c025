"""`robolearn sweep`: a grid search, with one `robolearn train` as a Ray task for each trial."""

from __future__ import annotations

import itertools
import json
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field

from robolearn.cluster.local import Child
from robolearn.cluster.ray_cluster import RaySettings, as_options, check_room, connected
from robolearn.cluster.train import TrainSettings
from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.process import Shutdown
from robolearn.core.redaction import redact
from robolearn.core.settings import Assignments, Count, Seed, Weight, as_list, read_settings
from robolearn.data.run import Run
from robolearn.data.status import Status, read_status
from robolearn.learn.settings import validated
from robolearn.telemetry.events import Event, Tail
from robolearn.telemetry.plots import draw_curves

log = logging.getLogger(__name__)


class SweepSettings(RaySettings):
    seeds: Annotated[list[Seed], BeforeValidator(as_list), Field(min_length=1)] = Field([0, 1, 2])
    """Each setting is run once with each of these."""
    vary: Assignments = Field([])
    """A setting and its values, as in actor_rate=1e-3,3e-4. Repeat it for all combinations."""
    cpus: Count | None = None
    """Cores for each run. The default is one in lockstep, and two in real time."""
    gpus: Weight = 0.0
    """GPUs for each run. A share of one will do."""


class Trial(NamedTuple):
    setting: str  # in words; empty if nothing varies
    seed: int
    run: Run
    values: Mapping[str, Any]


def sweep(folder: Path, values: Mapping[str, Any]) -> dict[str, Any]:
    """Run every trial, draw their learning curves, and return what `--json` prints."""
    settings = SweepSettings.parse_own(values)
    trials = _plan_trials(folder, settings, SweepSettings.others(values))
    results: dict[Path, Status] = {}
    with connected(settings.address) as ray:
        for trial, result in _run_trials(ray, trials, settings, Shutdown().on_signals()):
            results[trial.run.path] = result
            log.info("%d of %d, %s", len(results), len(trials), describe(_row(trial, result)))
    ended = [(trial, results[trial.run.path]) for trial in trials if trial.run.path in results]
    return {"runs": [_row(*each) for each in ended], "picture": _draw(folder, ended)}


def _row(trial: Trial, result: Status) -> dict[str, Any]:
    status = result.get("status", {})
    row = {"run": str(trial.run), "setting": trial.setting, "seed": trial.seed}
    figures = {key: status.get(key) for key in ("steps", "mean_return")}
    return row | figures | {"failure": result.get("failure")}


def describe(row: dict[str, Any]) -> str:
    mean = "no episode" if row["mean_return"] is None else f"return {row['mean_return']:.4g}"
    return f"{row['setting']} seed {row['seed']}: {'failed' if row['failure'] else mean}".strip()


def _draw(folder: Path, ended: list[tuple[Trial, Status]]) -> str | None:
    """Draw one curve for each setting over all its seeds, or for each seed if nothing varies."""
    lines: dict[str, list[Event]] = {}
    for trial, result in ended:
        for episode in result.get("episodes", []):
            lines.setdefault(trial.setting or f"seed {trial.seed}", []).append(episode)
    if not lines:
        return None
    folder.mkdir(parents=True, exist_ok=True)
    ordered = {name: sorted(line, key=lambda each: each["steps"]) for name, line in lines.items()}
    draw_curves(folder / "curves.png", "return", ordered, None, "steps")
    return str(folder / "curves.png")


def _plan_trials(folder: Path, settings: SweepSettings, shared: Mapping[str, Any]) -> list[Trial]:
    """Return a trial for each seed and combination, all checked before any starts."""
    varied = {key: _choices(value) for key, value in read_settings(settings.vary).items()}
    if taken := {"seed", "resume"} & {*varied, *shared}:
        raise InputError(f"A sweep takes no '{taken.pop()}'", "Give --seeds, and a new folder")
    trials = []
    for choice in itertools.product(*varied.values()):
        changes = dict(zip(varied, choice, strict=True))
        values = validated(TrainSettings, {"dashboard": "off", **shared, **changes})
        if not (values.get("steps") or values.get("seconds")):
            raise InputError("The runs of a sweep would never end", "Give --steps or --seconds")
        setting = " ".join(redact(f"{key}={value}") for key, value in changes.items())
        for seed in settings.seeds:
            name = re.sub(r"[^\w=.+-]+", "_", f"{setting} seed={seed}".strip())
            trials.append(Trial(setting, seed, Run(folder / name), values | {"seed": seed}))
    for index, trial in enumerate(trials):
        if trial.run.has_data or trial.run.path in (each.run.path for each in trials[:index]):
            raise InputError(f"{trial.run} is taken", "Choose a new folder, and repeat no value")
    return trials


def _choices(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [read_settings([f"it={each}"])["it"] for each in value.split(",")]
    return list(as_list(value))


def _run_trials(
    ray: Any, trials: Sequence[Trial], settings: SweepSettings, shutdown: Shutdown
) -> Iterator[tuple[Trial, Status]]:
    """Yield each trial as it ends, with its episodes and status, or with a `failure`."""
    tasks = {}
    for trial in trials:
        cores = settings.cpus or (1 if trial.values.get("pace") == "lockstep" else 2)
        needs = {"CPU": cores, "GPU": settings.gpus}
        check_room(ray, {"a run": needs}, all_at_once=False)
        values = {"threads": max(1, cores - 1), **trial.values}
        task = ray.remote(_train).options(**as_options(needs), max_retries=0)
        tasks[task.remote(str(trial.run), json.dumps(values), str(Path.cwd()))] = trial
    while tasks and not shutdown.requested:
        for done in ray.wait(list(tasks), timeout=0.2)[0]:
            try:
                result = json.loads(ray.get(done))
            except ray.exceptions.RayError as error:
                result = {"failure": f"Ray lost it: {str(error).strip().splitlines()[-1]}"}
            yield tasks.pop(done), result


def _train(path: str, values: str, folder: str) -> str:
    with suppress(OSError):
        os.chdir(folder)
    run = Run(path)
    try:
        train = Child(["train", path], json.loads(values), run.logs / "train.log")
        while train.exit_code is None:
            time.sleep(0.5)
            if any(r["state"] == "not armed yet" for r in read_status(run, False)["robots"]):
                train.close()
                raise InputError("The robot is hardware", "A sweep is for simulators")
        train.check()
    except RobolearnError as error:
        return json.dumps({"failure": str(error)})
    episodes = Tail(run.events).episodes()
    kept = [{key: each[key] for key in ("steps", "seconds", "return")} for each in episodes]
    return json.dumps({"episodes": kept, "status": read_status(run)})
