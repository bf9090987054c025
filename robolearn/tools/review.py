"""`robolearn data list`, `drop` and `restore`: a person chooses which episodes are learned from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from robolearn.core.errors import InputError
from robolearn.core.step import Source
from robolearn.data.episodes import (
    StoredEpisode,
    is_imitated,
    outcome,
    set_dropped,
    stored_episodes,
)
from robolearn.data.run import Run
from robolearn.telemetry.events import Tail, cut_reasons
from robolearn.telemetry.metrics import end_reason


def list_episodes(run: Run) -> list[dict[str, Any]]:
    cuts = cut_reasons(Tail(run.events).events())
    listed = (_describe(each, cuts.get(each.id, "unfinished")) for each in stored_episodes(run))
    return sorted(listed, key=lambda each: each["number"])


def drop_episodes(run: Run, numbers: Sequence[int], dropped: bool) -> list[int]:
    """Drop or restore them. Return their numbers, and those of their parts beyond any gap."""
    ids = {each.number: each.id for each in stored_episodes(run)}
    if unknown := [number for number in numbers if number not in ids]:
        cause = f"{run} has no episode {unknown[0]}: it holds {len(ids):,}, numbered from 1"
        raise InputError(cause, "Take the numbers from `robolearn data list`")
    chosen = dict.fromkeys(ids[number] for number in numbers)
    set_dropped(run, chosen, dropped)
    return sorted(number for number in ids if ids[number] in chosen)


def _describe(episode: StoredEpisode, cut_by: str) -> dict[str, Any]:
    steps, last = episode.steps[1:], episode.steps[-1]
    sources = Counter(step.source for step in steps)
    return {
        "number": episode.number,
        "steps": len(steps),
        "return": sum(step.reward for step in steps),
        "outcome": outcome(last),
        "end_reason": end_reason(last) if last.is_last else cut_by,
        "sources": {source.name.lower(): sources[source] for source in Source},
        "imitated": Source.HUMAN in sources and is_imitated(last) and not episode.is_dropped,
        "dropped": episode.is_dropped,
        "session": str(episode.id[0]),
        "episode": episode.id[1],
    }
