"""Small learners for tests: each algorithm on a tiny task, and a trainer without its sockets."""

from functools import cache

import numpy as np
import pytest
import torch
from lockstep import CPU, LockstepTrainer, mean_return
from robots import Counter
from support import make_step

from robolearn.algos.sac_rad import SacRad, SacRadConfig
from robolearn.data.checkpoint import Checkpoint, Manifest
from robolearn.data.replay_buffer import ReplayBuffer
from robolearn.data.run import Run
from robolearn.learn.gpu import Transfer
from robolearn.learn.prefetch import Prefetcher
from robolearn.learn.samplers import make_sampler
from robolearn.learn.settings import LearnSettings
from robolearn.learn.trainer import Trainer
from robolearn.telemetry.events import EventWriter

CUDA = torch.device("cuda", 0)
ON_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

SMALL = {"warmup_steps": 100, "width": 32, "discount": 0.3}
OFF_POLICY = SMALL | {"batch_size": 32, "updates_per_step": 0.5, "actor_rate": 3e-3}
ROLLOUTS = SMALL | {"rollout_steps": 100, "actor_rate": 3e-3}
DRAWING = ROLLOUTS | {"rollout_steps": 20, "warmup_steps": 40, "discount": 0.99}
DRAWING |= {"discriminator_updates": 0.2}
# For each algorithm: a robot, the steps in which it reaches a return above -1, and its settings.
TINY = {
    "sac-rad": ("Aim", 500, OFF_POLICY | {"n_step": 1}),
    "ddpg": ("Aim", 500, OFF_POLICY),
    "ppo": ("Aim", 1200, ROLLOUTS),
    "dppo": ("Aim", 1200, ROLLOUTS | {"target_kl": 0.05, "policy_steps": 10}),
    "trpo": ("Aim", 1200, SMALL | {"rollout_steps": 100, "target_kl": 0.05}),
    "a3c": ("Aim", 4000, ROLLOUTS | {"rollout_steps": 40, "actor_rate": 1.5e-3}),
    "acer": ("Pick", 1200, ROLLOUTS | {"rollout_steps": 40}),
    "spiral": ("Stamp", 1200, DRAWING),
}
ON_POLICY = ["ppo", "dppo", "trpo", "a3c"]


def tiny_trainer(algo, robot=None, **more):
    usual_robot, _, tuning = TINY[algo]
    return LockstepTrainer(algo, f"robots:{robot or usual_robot}", **tuning | more)


def train_tiny(algo, robot=None, steps=None, **more):
    return tiny_trainer(algo, robot, **more).train(steps or TINY[algo][1])


def evaluation_return(trainer):
    return mean_return(trainer.robot, trainer.policy())


trained = cache(train_tiny)


class LearnerHarness:
    def __init__(self, folder, schedule="free", **tuning):
        config = SacRadConfig(width=8, batch_size=4, warmup_steps=10, **tuning)
        self.run, self.agent = Run(folder), SacRad(Counter.spec, config, CPU)
        self.replay = ReplayBuffer(self.agent.policy.preprocessor, 1000)
        self.events = EventWriter(self.run.events)
        self.rng = np.random.default_rng(0)
        sampler = make_sampler(self.agent, self.replay, self.rng, schedule)
        self.prefetcher = Prefetcher(sampler, Transfer(CPU), 100, schedule)
        manifest = Manifest(Counter.spec, "sac-rad", {}, self.agent.policy.describe())
        self.trainer = Trainer(self.run, LearnSettings(), self.agent, manifest, self.events)
        self.trainer.publish()

    def update(self, reward=1.0):
        for index in range(5):
            self.replay.add(0, make_step(Counter.spec, self.replay.rows_added // 5, index))
        batch = self.replay.sample(self.agent.needs, self.rng)
        batch.reward[:] = reward
        self.trainer.do(Transfer(CPU).send(batch))

    @property
    def published(self):
        return Checkpoint.from_bytes(self.trainer.publisher.newest.data, "published")
