"""Dataset import and export: LeRobot, Minari and MCAP. Output appears complete or not at all.

A format's module reads it as a `table.Dataset`, and `convert` turns that into a robot's steps.
"""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path

from robolearn.core.errors import InputError, describe
from robolearn.core.files import PARTIAL, writing
from robolearn.core.spec import Spec
from robolearn.data import experience
from robolearn.data.checkpoint import read_manifest
from robolearn.data.episodes import Episode, EpisodeWriter, read_episodes, stored_spec
from robolearn.data.policy_store import resolve
from robolearn.data.run import Run
from robolearn.data.status import write_report
from robolearn.robot.driver import Driver
from robolearn.robot.drivers.hardware import HardwareRobot
from robolearn.serve.progress import Progress
from robolearn.telemetry.events import EventWriter
from robolearn.tools.datasets import lerobot, mcap, minari
from robolearn.tools.datasets.convert import Converter
from robolearn.tools.datasets.fields import ImportSettings
from robolearn.tools.datasets.table import Dataset

FORMATS = ("lerobot", "minari", "mcap")


def import_dataset(source: Path, run: Run, settings: ImportSettings) -> tuple[int, int]:
    """Import a dataset as a new run. Return its numbers of episodes and steps."""
    with _create_atomically(run.path) as path:
        with _reading(source):
            dataset = _open(source)
        spec, hardware = _robot(dataset, settings)
        with _reading(source):
            converter = Converter(dataset, spec, hardware, settings)
        return _store(Run(path), converter.spec, _read_episodes(source, converter.episodes()))


def export_run(run: Run, destination: Path, kind: str | None, task: str | None) -> None:
    if not (kind or destination.suffix.lower() == ".mcap"):
        raise InputError("There is no format to export in", f"Give --format {' or '.join(FORMATS)}")
    spec = stored_spec(run)
    if next(read_episodes(run), None) is None:
        raise InputError(f"{run} holds no steps", "Record or train first")
    with _create_atomically(destination) as path, writing(destination):
        if kind == "lerobot":
            lerobot.write_lerobot(path, spec, read_episodes(run), task or run.path.name)
        elif kind == "minari":
            minari.write_minari(path, spec, read_episodes(run), destination.name)
        else:
            mcap.write_mcap(path, spec, read_episodes(run))


def _open(source: Path) -> Dataset:
    if (source / lerobot.INFO).is_file():
        return lerobot.open_lerobot(source)
    for folder in (source, source.parent):  # people also give its folder "data"
        if (folder / minari.METADATA).is_file() and source in (folder, folder / "data"):
            return minari.open_minari(folder)
    if (source / lerobot.V1_INFO).is_file():
        raise lerobot.unknown_layout(source, "v1")
    raise InputError(
        f"{source} is neither a LeRobot nor a Minari dataset",
        f"Give a folder that holds {lerobot.INFO} or {minari.METADATA}",
    )


def _robot(dataset: Dataset, settings: ImportSettings) -> tuple[Spec, HardwareRobot | None]:
    if settings.like:
        recorded = experience.read_spec(Run(settings.like).experience)
        return recorded or read_manifest(resolve(settings.like)).spec, None
    if settings.robot:
        with redirect_stdout(sys.stderr), closing(Driver.open(settings)) as robot:
            return robot.spec, robot.hardware
    if dataset.metadata is None:
        remedy = "Give its --config or --robot, or --like with one of its runs"
        raise InputError("The dataset does not tell which robot its steps are for", remedy)
    return dataset.metadata.spec, None


def _store(run: Run, spec: Spec, episodes: Iterator[Episode]) -> tuple[int, int]:
    with (
        run.claim("serve"),
        closing(EventWriter(run.events)) as events,
        closing(EpisodeWriter(run, spec)) as writer,
    ):
        progress = Progress(events, {})
        for episode in episodes:
            progress.count_episode(writer.session, episode, writer.steps)
            writer.write(episode)
        report = progress.report(spec) | {"steps": writer.steps, "stored_steps": writer.steps}
        write_report(run, "serve", report | {"recording": True})
        return report["episodes"], writer.steps


def _read_episodes(source: Path, episodes: Iterator[Episode]) -> Iterator[Episode]:
    with _reading(source):
        yield from episodes


@contextmanager
def _reading(source: Path) -> Iterator[None]:
    """Report whatever a reader library raises as a damaged dataset."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError, AssertionError) as error:
        cause = f"{source} is damaged or incomplete ({describe(error)})"
        raise InputError(cause, "Copy or download it again") from error


@contextmanager
def _create_atomically(path: Path) -> Iterator[Path]:
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} exists already", "Choose a new name")
    partial = path.absolute().with_name(f".{path.absolute().name}.{os.getpid()}{PARTIAL}")
    try:
        with writing(path):
            partial.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with writing(path):
            partial.rename(path)
    finally:
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)
