"""An algorithm of your own: REINFORCE with normalised returns. From this folder:

robolearn train runs/cart --robot gym:CartPole-v1 --algo reinforce:Reinforce --pace lockstep
"""

import torch

from robolearn import Spec, kit


class ReinforceSettings(kit.AlgorithmSettings):
    rollout_steps: int = 500
    """Steps in each update. Like every setting, this becomes a flag and a config key."""


class Reinforce(kit.Algorithm):
    Config = ReinforceSettings

    def __init__(self, spec: Spec, config: ReinforceSettings, device: torch.device) -> None:
        super().__init__(spec, config, device)
        kit.initialise(self)
        self.to(device)
        self.optimiser = kit.Adam(self.policy.parameters(), config.actor_rate)

    @property
    def needs(self) -> kit.Rollouts:
        return kit.Rollouts(self.config.rollout_steps, self.config.warmup_steps, max_lag=2)

    def learn(self, batch: kit.Rollout, plan: None) -> dict[str, torch.Tensor]:
        self.optimiser.rate = self.config.actor_pace  # so that `robolearn set` takes effect
        log_prob = self.policy(batch.seen).log_prob(batch.sample)
        ratio = (log_prob.detach() - batch.log_prob).exp() * batch.drawn
        discount, no_value = self.config.discount * batch.continues, torch.zeros_like(ratio)
        returns = kit.vtrace(batch.reward, discount, no_value, ratio)[0][batch.drawn]
        advantage = (returns - returns.mean()) / (returns.std() + 1e-8)
        loss = -(advantage * log_prob[batch.drawn]).mean()
        kit.minimise([loss], self.optimiser)
        return {"loss": loss.detach()}
