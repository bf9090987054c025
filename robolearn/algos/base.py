"""What the learner expects of an algorithm. An algorithm sees no socket, file or clock."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from robolearn.algos.image_reward import RewardKind, RewardSource
from robolearn.algos.optim import Adam, AllReduce
from robolearn.core.settings import LIVE, Natural, Rate, Share, Weight
from robolearn.core.spec import Spec
from robolearn.data.batch import Needs, NewData
from robolearn.nets.actors import Actor
from robolearn.nets.network import PolicyNetwork
from robolearn.nets.preprocessing import Moments
from robolearn.nets.settings import PolicySettings

Metrics = dict[str, Tensor]
BatchSize = Annotated[int, Field(ge=2, le=65536)]
ReplaySize = Annotated[int, Field(ge=100)]


class AlgorithmSettings(PolicySettings):
    warmup_steps: Natural = 200
    """The number of warm-up (seed) steps, with random actions, before the first update."""
    discount: Share = 0.98
    """The discount factor (gamma): the weight of a reward one step later."""
    scale_rewards: bool = True
    """Normalise rewards by their running standard deviation, so that their units do not matter."""
    actor_rate: Rate = 1e-3
    """The actor's learning rate. TRPO has none."""
    critic_rate: Rate = 1e-3
    """The learning rate of the critics, or of the value function."""
    freeze_actor: Annotated[bool, LIVE] = False
    """Keep the policy as it is, with its encoder and normaliser."""
    freeze_critic: Annotated[bool, LIVE] = False
    """Keep the critics, or the value function, as they are."""

    # The reward model, which is in image_reward.py
    reward: RewardKind = "robot"
    """Learn from the robot's reward, or from a score of each episode's final frame."""
    reward_camera: str | None = None
    """The camera whose final frame is scored. The default is the first besides the target's."""
    target_camera: str = "target"
    """The camera that shows each episode's target, if the robot has one."""
    targets: str | None = None
    """A folder of target images."""
    conditioned: bool = True
    """Score a frame against its own episode's target, and not against targets in general."""
    discriminator_rate: Rate = 1e-3
    """The discriminator's learning rate."""
    discriminator_updates: Annotated[float, Field(ge=0, le=100), LIVE] = 0.03
    """The number of discriminator updates for each episode."""
    discriminator_replay: Annotated[int, Field(ge=1, le=2**16)] = 512
    """The capacity of the discriminator's replay buffer, in final frames."""
    gradient_penalty: Weight = 20.0
    """The coefficient of the discriminator's WGAN gradient penalty."""

    @property
    def actor_pace(self) -> float:
        """The actor's rate in force."""
        return 0.0 if self.freeze_actor else self.actor_rate

    @property
    def critic_pace(self) -> float:
        return 0.0 if self.freeze_critic else self.critic_rate

    @property
    def shared_encoder_learns(self) -> bool:
        return not (self.freeze_actor or self.freeze_critic)


class ReplaySettings(AlgorithmSettings):
    """Of the algorithms that learn from `Transitions`."""

    updates_per_step: Rate = 1.0
    """The update-to-data ratio (UTD). It is an upper limit in real time, and exact in lockstep."""
    replay_size: ReplaySize = 100_000
    """The capacity of the replay buffer, in readings. The default shrinks if it does not fit."""
    batch_size: BatchSize = 64
    """The minibatch size: transitions in each gradient step."""


class Algorithm(nn.Module, ABC):
    """Built as `Algorithm(spec, config, device)`. Its `state_dict` is all it needs to go on.

    `config` is replaced between two updates when the user tunes it, so read it in each.
    """

    Config: ClassVar[type[AlgorithmSettings]] = AlgorithmSettings
    takes: ClassVar[str] = "other actions"  # in words, what `fits` asks of a robot
    # Whether `learn` changes tensors in place and reads no tensor's value. On a GPU it is then
    # recorded once for each plan, and from there on replayed without Python.
    recordable: ClassVar[bool] = False
    # Whether several learners stay in step if they call `learn` together on different batches.
    # Whatever steers it, besides gradients, must then come from `all_reduce`.
    shares_updates: ClassVar[bool] = False
    # What changes in the recipe for a run that starts from demonstrations.
    demonstration_recipe: ClassVar[Mapping[str, Any]] = {}
    all_reduce = AllReduce()
    updates: int = 0

    def __init__(
        self,
        spec: Spec,
        config: AlgorithmSettings,
        device: torch.device,
        actor: type[Actor] | None = None,
    ) -> None:
        """A subclass adds its networks, moves all to `device`, and then makes its optimisers."""
        super().__init__()
        self.config, self.policy = config, PolicyNetwork(spec, config, actor)
        self.rewards = Moments(1)
        has_reward_model = config.reward != "robot"
        self.reward_source = (
            RewardSource(self.policy.preprocessor, config) if has_reward_model else None
        )

    @staticmethod
    def fits(spec: Spec) -> bool:
        return True

    @staticmethod
    def recipe(spec: Spec, device: torch.device) -> dict[str, Any]:
        """Return the settings that suit this robot and device better than Config's defaults."""
        return {"frame_stack": 3} if spec.state_size == 0 else {}  # only a stack shows speed

    @property
    @abstractmethod
    def needs(self) -> Needs: ...

    def join(self, all_reduce: AllReduce) -> None:
        self.all_reduce = all_reduce
        for part in self.modules():
            if isinstance(part, Adam):
                part.all_reduce = all_reduce

    def plan(self) -> Hashable:
        """Return all that the next update depends on besides tensors, such as whose turn it is."""
        return None

    @abstractmethod
    def learn(self, batch: Any, plan: Any) -> Metrics:
        """Train on one batch of the kind that `needs` asks for."""

    def update(self, batch: Any) -> Metrics:
        if self.reward_source is not None:
            batch = batch.with_reward(self.reward_source.rewards(batch))
        metrics = self.learn(batch, self.plan())
        self.updates += 1
        return metrics

    def observe(self, new_data: NewData[Tensor]) -> Metrics:
        """See each new step once, for running statistics."""
        if not self.config.freeze_actor:
            # Colours freeze when training starts. A target grows in the frame as the robot
            # improves, and would be dimmed for no longer being rare.
            self.policy.normaliser.add(new_data.readings, colours=self.updates == 0)
            self.policy.normaliser.add_starts(new_data.readings, new_data.began)
        if self.reward_source is not None:
            return self.reward_source.observe(new_data, self.config)
        if len(new_data.rewards):
            self.rewards.add(new_data.rewards[:, None])
        return {}

    def rescale_rewards(self, rewards: Tensor) -> None:
        """Forget the spread of the rewards so far, and take that of these."""
        if len(rewards) and self.reward_source is None:
            for moment in self.rewards.buffers():
                moment.zero_()
            self.rewards.add(rewards[:, None])

    def reward_scale(self, size_counts: float = 1.0) -> Tensor | float:
        """Return one over the rewards' deviation, with `size_counts` of their mean added in.

        So a reward that hardly varies, such as one for staying alive, is measured by its size.
        """
        if not self.config.scale_rewards:
            return 1.0
        spread = (self.rewards.variance + (size_counts * self.rewards.mean).square()).sqrt()
        # With no dimensions it can multiply a tensor on mps, although the moments are on the CPU.
        return torch.where(spread > 0, 1 / spread, 1).float().squeeze()
