"""Demonstrations and takeovers, which fill half of each batch (RLPD, Ball et al. 2023)."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from robolearn.core.compatibility import accepting, check_experience
from robolearn.core.errors import InputError
from robolearn.core.outliers import RewardClipper
from robolearn.core.spec import Array
from robolearn.core.step import Source, Step
from robolearn.data import experience
from robolearn.data.batch import Batch, Needs, NewData, Transitions
from robolearn.data.episodes import is_imitated, read_episodes, stored_spec
from robolearn.data.preprocessing import Preprocessor
from robolearn.data.replay_buffer import ReplayBuffer
from robolearn.data.run import Run
from robolearn.learn.capacity import memory_bytes
from robolearn.learn.transfer import Transfer

log = logging.getLogger(__name__)

_TAKEOVERS_A_PLACE = 8  # steps; without demonstrations, the first few must not fill half a batch


class DemonstrationBuffer:
    """Demonstrations have a replay of their own, for good. Takeovers are rows of the robot's."""

    def __init__(self, replay: ReplayBuffer, transfer: Transfer) -> None:
        self._replay, self._transfer = replay, transfer
        self._takeovers: deque[int] = deque()
        self._demonstrations: ReplayBuffer | None = None
        self._starts = np.zeros(0, np.int64)

    def read_demonstrations(
        self,
        runs: Sequence[Run],
        preprocessor: Preprocessor,
        needs: Needs,
        accepted: Sequence[str] = (),
    ) -> NewData[Array]:
        """`accepted` names changes that the user calls harmless, besides those of the spec."""
        if not isinstance(needs, Transitions):
            cause = "This algorithm learns from its own rollouts, and not from --demos"
            raise InputError(cause, "Give --algo sac-rad or ddpg")
        robot = accepting(preprocessor.spec, *accepted)
        for run in runs:
            trouble = f"The demonstrations in {run} do not fit this robot"
            check_experience(robot, stored_spec(run), trouble)
        most = sum(1 for run in runs for _ in experience.read(run.experience))
        if most * ReplayBuffer.row_bytes(preprocessor) > memory_bytes() / 2:
            cause = f"The {most:,} demonstrated steps would take over half of the memory"
            raise InputError(cause, "Give fewer --demos, or lower --image-size")
        replay, clipper, starts = ReplayBuffer(preprocessor, max(1, most)), RewardClipper(), []
        for episode in (
            episode for run in runs for episode in read_episodes(run, preprocessor.spec)
        ):
            is_copied = is_imitated(episode[-1])
            for step in episode:  # a failure shows what actions lead to, but is not to be copied
                added = step if is_copied else replace(step, source=Source.POLICY)
                if (previous := replay.add(0, clipper.clip_step(added))) is not None:
                    starts.append(previous)
        if not starts:
            remedy = "Record some, see `robolearn data list` for dropped ones, or leave out --demos"
            raise InputError("The demonstrations hold no steps", remedy)
        self._demonstrations, self._starts = replay, np.array(starts)
        log.info("half of each batch is from %d demonstrated steps, and takeovers", len(starts))
        return replay.newest(len(replay))

    def add_takeover(self, row: int) -> None:
        """Note a row of the robot's replay from which a person went on."""
        self._takeovers.append(row)
        self._forget_overwritten()

    def sample(self, needs: Transitions, rng: np.random.Generator) -> Batch[Array] | None:
        self._forget_overwritten()
        shown, taken, places = len(self._starts), len(self._takeovers), needs.batch_size // 2
        if not shown:
            places = min(places, taken // _TAKEOVERS_A_PLACE)
        own = self._replay.sample(replace(needs, batch_size=needs.batch_size - places), rng)
        if own is None or not places:
            return own
        picks, parts = rng.integers(shown + taken, size=places), [own]
        if self._demonstrations is not None and len(rows := self._starts[picks[picks < shown]]):
            parts.append(self._demonstrations.transitions(rows, needs))
        if steered := [self._takeovers[pick - shown] for pick in picks[picks >= shown]]:
            parts.append(self._replay.transitions(np.array(steered), needs))
        return self._transfer.join(parts)

    def _forget_overwritten(self) -> None:
        while self._takeovers and not self._replay.holds(self._takeovers[0]):
            self._takeovers.popleft()


class ImitationGate:
    """Keeps a person's steps in the robot's replay from being imitated until their episode has
    turned out well. The critics learn from them at once.
    """

    def __init__(self, replay: ReplayBuffer) -> None:
        self._replay = replay
        self._waiting: dict[int, tuple[Step, deque[int]]] = {}  # each robot's last step, and rows

    def add(self, stream: int, step: Step) -> None:
        """Take note of the step that the replay has just been given."""
        before, rows = self._waiting.pop(stream, (None, deque()))
        if not step.follows(before):
            rows.clear()
        if step.source is Source.HUMAN:
            rows.append(self._replay.rows_added - 1)
            self._replay.set_shown([rows[-1]], False)
            if len(rows) == 1:
                self._forget_vanished()
        oldest = self._replay.rows_added - len(self._replay)
        while rows and rows[0] < oldest:
            rows.popleft()
        if rows and is_imitated(step):
            self._replay.set_shown(list(rows), True)
        elif rows and not step.is_last:
            self._waiting[stream] = step, rows

    def _forget_vanished(self) -> None:
        """A robot that is gone never ends its episode."""
        oldest = self._replay.rows_added - len(self._replay)
        self._waiting = {key: each for key, each in self._waiting.items() if each[1][-1] >= oldest}
