"""`robolearn reward fit`: from marked episodes to a success classifier, and how far to trust it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from robolearn.core.compatibility import AcceptSettings, accepting, check_policy, resized
from robolearn.core.errors import InputError
from robolearn.core.files import output_path
from robolearn.core.settings import Count, Positive, Seed, Weight, as_list
from robolearn.core.spec import Array, Observation, Spec
from robolearn.data.checkpoint import SUFFIX
from robolearn.data.episodes import Episode, numbered_episodes, outcome, stored_spec
from robolearn.data.run import Run
from robolearn.policy.classifier import Classifier, classifier_spec
from robolearn.telemetry.plots import draw_rows

Fraction = Annotated[float, Field(gt=0, lt=1)]


class FitSettings(AcceptSettings):
    output: str = "classifier.safetensors"
    """The file to write. The picture of its mistakes goes beside it, as a .png."""
    cameras: Annotated[list[str], BeforeValidator(as_list), Field(min_length=1)] | None = None
    """The cameras to classify from. The default is all."""
    success_seconds: Positive = 0.3
    """How long before its mark an episode is sure to show the success."""
    unsure_seconds: Weight = 0.7
    """How long before that it may or may not. Those frames are left out."""
    held_out: Fraction = 0.2
    """The share of episodes that is kept back, to test with."""
    classifier_threshold: Fraction | None = None
    """How sure it must be of a success. The default is as strict as the marked ones allow."""
    classifier_frames: Count = 3
    """How many frames in a row the report takes for a success, as a task does."""
    updates: Count = 1500
    """Gradient steps."""
    image_size: Annotated[int, Field(ge=4, le=1024)] = 64
    """Shrink frames to about this many pixels squared."""
    pretrained: str | None = None
    """Add the features of a frozen ResNet-18: timm/resnet18.a1_in1k, or a folder that holds it."""
    seed: Seed = 0
    """The seed of the weights and of which episodes are held out."""


UNSURE = -1
_LEAST_SUCCESSES = 2
_SHOWN = 6  # frames in each row of the picture


@dataclass(frozen=True)
class Marked:
    name: str
    frames: Sequence[Observation]
    labels: Array  # 1, 0 or UNSURE for each frame

    @property
    def is_success(self) -> bool:
        return bool(self.labels[-1] == 1)


def label(episode: Episode, sure: int, unsure: int) -> Array | None:
    """Label the last `sure` frames as the mark says, and the `unsure` before them as UNSURE."""
    ended = outcome(episode[-1])
    if ended != "success" and (ended != "failure" or episode[-1].partial):
        return None
    labels = np.array([bool(step.success) for step in episode], np.int64)
    if labels[-1] and labels.sum() == 1:  # a single mark, which a person gives late
        labels[max(1, len(labels) - sure - unsure) :] = UNSURE
        labels[max(1, len(labels) - sure) :] = 1
    return labels


def split(
    episodes: Sequence[Marked], share: float, rng: np.random.Generator
) -> tuple[list[Marked], list[Marked]]:
    """Split into training and test sets by episode, because an episode's frames are alike."""
    successes = [each for each in episodes if each.is_success]
    if len(successes) < _LEAST_SUCCESSES:
        raise InputError(
            f"Of {len(episodes)} marked episodes, {len(successes)} ended in success",
            "Record about twenty, and press s when the task is done",
        )
    fitted, held = [], []
    for group in (successes, [each for each in episodes if not each.is_success]):
        shuffled = [group[index] for index in rng.permutation(len(group))]
        count = min(max(1, round(share * len(group))), len(group) - 1)
        held += shuffled[:count]
        fitted += shuffled[count:]
    if not any((each.labels == 0).any() for each in fitted):
        remedy = "Record longer episodes or some failures, or lower --unsure-seconds"
        raise InputError("There are no frames to use as negative examples", remedy)
    return fitted, held


def fit_reward(runs: Sequence[Run], settings: FitSettings) -> dict[str, Any]:
    output = output_path(settings.output, SUFFIX)
    spec = _cameras(runs, settings)
    marked = [episode for run in runs for episode in _marked(run, spec, settings)]
    fitted, held = split(marked, settings.held_out, np.random.default_rng(settings.seed))
    from robolearn.tools.classifier_training import fit  # slow, so bad input is refused before it

    checkpoint = fit(spec, fitted, settings)
    checkpoint.save(output)
    classifier = Classifier(checkpoint, str(output))
    scores = [np.array([classifier.chance(seen) for seen in each.frames]) for each in held]
    _draw_mistakes(output.with_suffix(".png"), held, scores, classifier.threshold)
    figures = score(held, scores, classifier.threshold, settings.classifier_frames)
    files = {"classifier": str(output), "picture": str(output.with_suffix(".png"))}
    return files | {"fitted_episodes": len(fitted), "threshold": classifier.threshold} | figures


def score(
    held: Sequence[Marked], scores: Sequence[Array], threshold: float, frames: int
) -> dict[str, Any]:
    labels = np.concatenate([episode.labels for episode in held])
    called = np.concatenate(scores) >= threshold
    wrongly_ended, recognised = [], 0
    for episode, each in zip(held, scores, strict=True):
        in_a_row = np.convolve(each >= threshold, np.ones(frames))
        [ends] = (in_a_row[: len(each)] == frames).nonzero()
        if len(ends) and episode.labels[ends[0]] == 0:
            wrongly_ended.append(f"{episode.name}, step {ends[0]}")
        elif episode.is_success:  # the recording stops at the mark, where a robot would go on
            recognised += bool(len(ends) or each[-1] >= threshold)
    return {
        "held_out_episodes": len(held),
        "held_out_successes": sum(episode.is_success for episode in held),
        "recognised_successes": recognised,
        "negative_frames": int((labels == 0).sum()),
        "false_positives": int((called & (labels == 0)).sum()),
        "wrongly_ended": wrongly_ended,
    }


def _cameras(runs: Sequence[Run], settings: FitSettings) -> Spec:
    first = stored_spec(runs[0])
    names = settings.cameras or list(first.cameras)
    if not names:
        raise InputError(f"{runs[0]} has no camera", "Record with a --camera")
    for run in runs:
        stored = stored_spec(run)
        for name in set(names) - stored.cameras.keys():
            remedy = f"Give --cameras some of {list(stored.cameras)}, or other runs"
            raise InputError(f"{run} has no camera '{name}'", remedy)
        here = accepting(classifier_spec(stored, names), *settings.accept_changes)
        check_policy(here, classifier_spec(first, names), f"{run} has other cameras than {runs[0]}")
    return classifier_spec(first, names)


def _marked(run: Run, spec: Spec, settings: FitSettings) -> list[Marked]:
    period, found = stored_spec(run).period, []
    sure, unsure = (round(s / period) for s in (settings.success_seconds, settings.unsure_seconds))
    for number, episode in numbered_episodes(run):
        if (labels := label(episode, max(1, sure), unsure)) is not None:
            seen = (resized(step, spec).observation for step in episode)
            frames = [{name: each[name] for name in spec.cameras} for each in seen]
            found.append(Marked(f"{run.path.name} {number}", frames, labels))
    return found


def _draw_mistakes(
    path: Path, held: Sequence[Marked], scores: Sequence[Array], threshold: float
) -> None:
    titles = {0: "Negatives with the highest scores", 1: "Successes with the lowest scores"}
    rows: dict[str, list[tuple[Sequence[Array], str, bool]]] = {}
    for truth, title in titles.items():
        frames = [
            (chance, f"{episode.name}, step {index}", episode.frames[index])
            for episode, each in zip(held, scores, strict=True)
            for index, chance in enumerate(each)
            if episode.labels[index] == truth
        ]
        frames.sort(key=lambda frame: frame[0], reverse=not truth)
        rows[f"{title}. Red is a mistake."] = [
            (list(seen.values()), f"{chance:.2%}: {name}", (chance >= threshold) != truth)
            for chance, name, seen in frames[:_SHOWN]
        ]
    draw_rows(path, rows)
