"""Learning from people: demonstrations, and interventions (takeovers) during training.

Together they fill half of each batch, which RLPD (Ball et al. 2023) calls symmetric sampling. The
actions of episodes that went well are also the targets of SAC's behaviour cloning loss.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from robolearn.core.compatibility import accepting, check_experience
from robolearn.core.errors import InputError
from robolearn.core.platform import memory_bytes
from robolearn.core.rewards import RewardClipper
from robolearn.core.spec import Array
from robolearn.core.step import Source, Step
from robolearn.data import experience
from robolearn.data.batch import Batch, Needs, NewData, Transitions
from robolearn.data.episodes import is_imitated, read_episodes, stored_spec
from robolearn.data.preprocessing import Preprocessor
from robolearn.data.replay_buffer import ReplayBuffer
from robolearn.data.run import Run
from robolearn.learn.gpu import Transfer

log = logging.getLogger(__name__)

# Without demonstrations, the first few intervention steps must not fill half of every batch.
_INTERVENTION_STEPS_PER_ROW = 8


class DemonstrationBuffer:
    """Mixes demonstrations and interventions into batches from the robot's replay buffer.

    Demonstrations have a replay buffer of their own, which is never overwritten. Interventions are
    rows of the robot's.
    """

    def __init__(self, replay: ReplayBuffer, transfer: Transfer) -> None:
        self._replay, self._transfer = replay, transfer
        self._interventions: deque[int] = deque()
        self._demonstrations: ReplayBuffer | None = None
        self._starts = np.zeros(0, np.int64)

    def read_demonstrations(
        self,
        runs: Sequence[Run],
        preprocessor: Preprocessor,
        needs: Needs,
        accepted: Sequence[str] = (),
    ) -> NewData[Array]:
        """Load the runs' episodes, and return their steps for the algorithm's running statistics.

        `accepted` names differences from this robot that the user has declared harmless.
        """
        if not isinstance(needs, Transitions):
            cause = "This algorithm learns from its own rollouts, and not from --demos"
            raise InputError(cause, "Give --algo sac-rad or ddpg")
        robot = accepting(preprocessor.spec, *accepted)
        for run in runs:
            cause = f"The demonstrations in {run} do not fit this robot"
            check_experience(robot, stored_spec(run), cause)
        steps = sum(1 for run in runs for _ in experience.read(run.experience))
        if steps * ReplayBuffer.row_bytes(preprocessor) > memory_bytes() / 2:
            cause = f"The {steps:,} demonstrated steps would take over half of the memory"
            raise InputError(cause, "Give fewer --demos, or lower --image-size")
        replay, clipper, starts = ReplayBuffer(preprocessor, max(1, steps)), RewardClipper(), []
        for episode in chain.from_iterable(read_episodes(run, preprocessor.spec) for run in runs):
            imitate = is_imitated(episode[-1])  # a failed episode trains only the critics
            for step in episode:
                added = step if imitate else replace(step, source=Source.POLICY)
                if (previous := replay.add(0, clipper.clip_step(added))) is not None:
                    starts.append(previous)
        if not starts:
            remedy = "Record some, see `robolearn data list` for dropped ones, or leave out --demos"
            raise InputError("The demonstrations hold no steps", remedy)
        self._demonstrations, self._starts = replay, np.array(starts)
        log.info("half of each batch is from %d demonstrated steps, and takeovers", len(starts))
        return replay.newest(len(replay))

    def add_intervention(self, row: int) -> None:
        """Record a row of the robot's replay buffer from which a person took the next step."""
        self._interventions.append(row)
        self._forget_overwritten()

    def sample(self, needs: Transitions, rng: np.random.Generator) -> Batch[Array] | None:
        self._forget_overwritten()
        demos, interventions = len(self._starts), len(self._interventions)
        count = needs.batch_size // 2
        if not demos:
            count = min(count, interventions // _INTERVENTION_STEPS_PER_ROW)
        online = self._replay.sample(replace(needs, batch_size=needs.batch_size - count), rng)
        if online is None or not count:
            return online
        picks, parts = rng.integers(demos + interventions, size=count), [online]
        if self._demonstrations is not None and len(rows := self._starts[picks[picks < demos]]):
            parts.append(self._demonstrations.transitions(rows, needs))
        if intervened := [self._interventions[pick - demos] for pick in picks[picks >= demos]]:
            parts.append(self._replay.transitions(np.array(intervened), needs))
        return self._transfer.join(parts)

    def _forget_overwritten(self) -> None:
        while self._interventions and not self._replay.holds(self._interventions[0]):
            self._interventions.popleft()


class ImitationGate:
    """Withholds intervention steps from behaviour cloning until their episode has ended well.

    The critics learn from them at once.
    """

    def __init__(self, replay: ReplayBuffer) -> None:
        self._replay = replay
        self._waiting: dict[int, tuple[Step, deque[int]]] = {}  # each robot's last step, and rows

    def add(self, stream: int, step: Step) -> None:
        """Follow the step that has just been added to the replay buffer."""
        before, rows = self._waiting.pop(stream, (None, deque()))
        if not step.follows(before):
            rows.clear()
        if step.source is Source.HUMAN:
            rows.append(self._replay.rows_added - 1)
            self._replay.set_imitated([rows[-1]], False)
            if len(rows) == 1:
                self._forget_departed_robots()
        while rows and rows[0] < self._replay.oldest_row:
            rows.popleft()
        if rows and is_imitated(step):
            self._replay.set_imitated(list(rows), True)
        elif rows and not step.is_last:
            self._waiting[stream] = step, rows

    def _forget_departed_robots(self) -> None:
        """Drop overwritten rows, because a robot that has left never ends its episode."""
        oldest = self._replay.oldest_row
        self._waiting = {key: each for key, each in self._waiting.items() if each[1][-1] >= oldest}
