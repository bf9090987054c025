"""Training in lockstep in one thread: the real policy, sampler and algorithm, with no sockets."""

from dataclasses import replace

import numpy as np
import torch

from robolearn.algos.registry import configure, find_algorithm
from robolearn.core.step import Step
from robolearn.data.checkpoint import Checkpoint, Manifest
from robolearn.data.replay_buffer import ReplayBuffer
from robolearn.learn.gpu import Transfer
from robolearn.learn.replay import rows_needed
from robolearn.learn.samplers import make_sampler
from robolearn.policy.loading import load_policy
from robolearn.robot.driver import Driver
from robolearn.robot.settings import DriverSettings

CPU = torch.device("cpu")


def open_robot(name, **settings):
    return Driver.open(DriverSettings(robot=name, pace="lockstep", **settings))


def run_episode(robot, policy, rng=None, seed=None, episode=0):
    """Yield an episode's steps. `policy()` is asked for anew at each."""
    step, state = Step(episode, 0, robot.reset(seed).observation), None
    yield step
    while not step.is_last:
        state = policy().observe(state, step)
        [decision] = policy().act([state], rng)
        applied, reading = robot.apply(decision.action), robot.read()
        step = replace(
            Step(episode, step.index + 1, reading.observation, applied, reward=reading.reward),
            terminated=reading.terminated,
            truncated=reading.truncated,
            behaviour=decision.behaviour,
        )
        yield step


def mean_return(robot, policy, episodes=20, rng=None):
    steps = (
        step for seed in range(episodes) for step in run_episode(robot, lambda: policy, rng, seed)
    )
    return sum(step.reward for step in steps) / episodes


class LockstepTrainer:
    def __init__(self, algo, robot, seed=0, lag=0, device=CPU, **tuning):
        torch.manual_seed(seed)
        self.algo, self.robot, self.rng = algo, open_robot(robot), np.random.default_rng(seed)
        config = configure(algo, self.robot.spec, device, None, tuning)
        self.agent = find_algorithm(algo)(self.robot.spec, config, device)
        replay = ReplayBuffer(self.agent.policy.preprocessor, rows_needed(self.agent.needs))
        self.sampler, self.send = make_sampler(self.agent, replay, self.rng), Transfer(device).send
        self.policies = [self.policy()] * (lag + 1)
        self.steps = self.episodes = self._rows = 0
        self._round_end, self._seed, self.metrics = self.sampler.round_end(0), seed, {}

    def checkpoint(self, whole=True):
        agent = self.agent
        state = agent.state_dict() if whole else agent.policy.state_dict(prefix="policy.")
        described = agent.config.model_dump(mode="json"), agent.policy.describe()
        manifest = Manifest(self.robot.spec, self.algo, *described, updates=agent.updates)
        return Checkpoint(manifest, {name: t.cpu().numpy().copy() for name, t in state.items()})

    def policy(self):
        return load_policy(self.checkpoint(whole=False), "the policy")

    def train(self, steps):
        """Go on to the end of the episode in which the run has that many steps."""
        while self.steps < steps:
            self.episodes += 1
            seed, self._seed, self.last_return = self._seed, None, 0.0
            for step in run_episode(
                self.robot, lambda: self.policies[0], self.rng, seed, self.episodes
            ):
                self._learn(step)
                self.last_return += step.reward
        return self

    def _learn(self, step):
        self.steps += step.is_transition
        self.sampler.add(0, step, self.steps)
        while self.sampler.is_batch_due:
            drawn = self.sampler.draw()
            if drawn and (batch := self.sampler.drop_stale(self.send(drawn), self.agent.updates)):
                self.batch = batch
                self.metrics |= self.agent.update(batch)
        if self.steps >= self._round_end:
            replay = self.sampler.replay
            fresh = self.send(replay.newest(replay.rows_added - self._rows))
            self.metrics |= self.agent.observe(fresh)
            self._rows, self._round_end = replay.rows_added, self.sampler.round_end(self.steps)
            self.policies = [*self.policies[1:], self.policy()]
