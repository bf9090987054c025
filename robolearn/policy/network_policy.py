"""A checkpoint's policy: preprocessing, exploration noise, and a runtime for its network."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from robolearn.core.interfaces import EncoderPreview
from robolearn.core.spec import Array, Discrete
from robolearn.core.step import Behaviour, Decision, Step
from robolearn.data.checkpoint import Checkpoint, under
from robolearn.data.preprocessing import Inputs, Preprocessor, ProcessedReading, shrink
from robolearn.data.start_views import is_unfamiliar
from robolearn.nets.runtime import INPUT, OnnxFrozenEncoder, Runtime
from robolearn.nets.settings import PolicySettings
from robolearn.policy.exploration import correlated, noise_for, uniform


@dataclass
class PolicyState:
    """What a policy keeps for one robot during an episode. It outlasts a swap of weights."""

    preprocessor: Preprocessor
    readings: list[ProcessedReading]  # the frame stack, oldest first
    actor: object = None  # the kind of actor that the next two belong to
    noise: Array | None = None
    is_noise_used: bool = True
    memory: Array | None = None  # a recurrent network's hidden state


class NetworkPolicy:
    """Implements `Policy`."""

    def __init__(self, checkpoint: Checkpoint, settings: PolicySettings, runtime: Runtime) -> None:
        manifest, frozen = checkpoint.manifest, OnnxFrozenEncoder.of(checkpoint)
        self.spec, self.preprocessor = manifest.spec, settings.preprocessor(manifest.spec, frozen)
        self._settings, self._runtime, self._updates = settings, runtime, manifest.updates
        self._is_discrete = isinstance(self.spec.action, Discrete)
        self._noise = noise_for(settings, self._is_discrete)
        self._warm_up_correlation = None if manifest.updates else self._noise.warm_up_correlation
        inputs = under(INPUT, checkpoint.probe)
        self._no_noise, self._no_memory = (np.zeros_like(inputs[n][0]) for n in ("noise", "memory"))
        self._actor = manifest.policy["kind"], len(self._no_memory)
        self._start_views = {
            name: copy.deepcopy(
                under(f"normaliser.start_views.{index}.", checkpoint.policy_tensors)
            )
            for index, name in enumerate(self.spec.cameras)
        }

    def observe(self, memory: object, step: Step) -> PolicyState:
        preprocessor = self.preprocessor
        if not isinstance(memory, PolicyState) or memory.preprocessor != preprocessor:
            first = preprocessor.prepare(step, None)
            return PolicyState(preprocessor, [first] * preprocessor.frame_stack)
        readings = [*memory.readings[1:], preprocessor.prepare(step, memory.readings[-1])]
        kept = memory.actor, memory.noise, memory.is_noise_used, memory.memory
        return PolicyState(preprocessor, readings, *kept)

    def act(
        self, states: Sequence[PolicyState], rng: np.random.Generator | None, /
    ) -> list[Decision]:
        noise = self._take_noise(states, rng)
        if rng and self._warm_up_correlation is not None:
            return list(map(Decision, self.preprocessor.from_unit(uniform(noise))))
        memory = np.array([state.memory for state in states])
        outputs, decisions = self._run(states, noise, memory), []
        actions = outputs["action"]
        actions = actions if self._is_discrete else self.preprocessor.from_unit(actions)
        for row, state in enumerate(states):
            behaviour = None
            if rng and "log_prob" in outputs:
                drawn = outputs["sample"][row], outputs["log_prob"].item(row)
                behaviour = Behaviour(
                    *drawn, outputs["distribution"][row], memory[row], self._updates
                )
            if "next_memory" in outputs:
                state.memory = outputs["next_memory"][row]
            decisions.append(Decision(actions[row], behaviour))
        return decisions

    def draw_ahead(self, states: Sequence[PolicyState], rng: np.random.Generator, /) -> None:
        last, warm_up = np.array([state.noise for state in states]), self._warm_up_correlation
        noise = self._noise.next(last, rng) if warm_up is None else correlated(last, warm_up, rng)
        for row, state in enumerate(states):
            state.noise, state.is_noise_used = noise[row], False

    def _take_noise(self, states: Sequence[PolicyState], rng: np.random.Generator | None) -> Array:
        for state in states:
            if state.actor != self._actor:  # its episode has just begun, or another kind acted
                state.actor, state.memory, state.is_noise_used = self._actor, self._no_memory, True
                state.noise = self._noise.start(len(self._no_noise), rng) if rng else self._no_noise
        if rng is None:
            return np.array([self._no_noise] * len(states))
        if used := [state for state in states if state.is_noise_used]:
            self.draw_ahead(used, rng)
        for state in states:
            state.is_noise_used = True
        return np.array([state.noise for state in states])

    def previews(self, memory: object) -> dict[str, EncoderPreview]:
        if not isinstance(memory, PolicyState) or memory.preprocessor != self.preprocessor:
            return {}
        outputs, previews = self._run([memory], self._no_noise[None], self._no_memory[None]), {}
        for index, (name, image) in enumerate(self.preprocessor.cameras.items()):
            keypoints = outputs.get(f"keypoints.{index}", np.zeros((1, 3, 0), np.float32))[0].T
            keypoints[:, 2] = keypoints[:, 2].clip(0) / keypoints[:, 2].max(initial=1e-3)
            (top, left), frame = self._settings.margins(image), memory.readings[-1].frames[index]
            frame = frame[top : -top or None, left : -left or None]
            attention = outputs.get(f"attention.{index}", [None])[0]
            previews[name] = EncoderPreview(frame, keypoints, attention)
        return previews

    def unfamiliar_cameras(self, first: Step) -> list[str]:
        return [
            name
            for name, image in self.preprocessor.cameras.items()
            if (views := self._start_views[name])
            and is_unfamiliar(shrink(first.observation[name], image), **views)
        ]

    def with_features(self, step: Step) -> Step:
        return self.preprocessor.with_features(step)

    def inputs(self, states: Sequence[PolicyState]) -> Inputs[Array]:
        frames = tuple(
            np.array([[reading.frames[camera] for reading in state.readings] for state in states])
            for camera in range(len(self.preprocessor.cameras))
        )
        return Inputs(frames, np.array([state.readings[-1].state for state in states], np.float32))

    def _run(self, states: Sequence[PolicyState], noise: Array, memory: Array) -> dict[str, Array]:
        inputs = self.inputs(states)
        feed = {f"frames.{index}": frames for index, frames in enumerate(inputs.frames)}
        return self._runtime.run(feed | {"state": inputs.state, "noise": noise, "memory": memory})
