"""A plain SAC-RAD, written for clarity: the reference that the optimised update must match.

It copies the optimised agent's initial weights, and draws random numbers in the same order.
"""

import copy

import torch
from torch import nn
from torch.distributions import Normal


class Camera(nn.Module):
    def __init__(self, optimised, config):
        super().__init__()
        self.convolutions = copy.deepcopy(optimised.convolutions).to(
            memory_format=torch.contiguous_format
        )
        self.blobs, self.batches, self.mean, self.variance = config.keypoints == "blobs", 0, 0, 1

    def forward(self, pixels):
        maps = self.convolutions[0](pixels)
        for layer in self.convolutions[1:]:
            maps = layer(maps.relu())
        height, width = maps.shape[2:]
        ys, xs = torch.linspace(-1, 1, height)[:, None], torch.linspace(-1, 1, width)
        if not self.blobs:
            attention = maps.flatten(2).softmax(2).reshape(maps.shape)
            return torch.stack([(attention * axis).sum((2, 3)) for axis in (ys, xs)], 2).flatten(1)
        mass = maps.relu().mean((2, 3)) + 0.005
        centres = [(maps.relu() * axis).mean((2, 3)) / mass for axis in (ys, xs)]
        features = torch.cat([*centres, mass.sqrt()], 1)
        if self.training:
            self.batches += 1
            share = max(0.05, 1 / self.batches)
            self.mean = (1 - share) * self.mean + share * features.detach().mean(0)
            self.variance = (1 - share) * self.variance + share * features.detach().var(0)
        return (0.45 * (features - self.mean) / (self.variance + 1e-4) ** 0.5).clamp(-5, 5)


def mlp(optimised, which, layer_norm):
    layers = []
    for weight, bias in zip(optimised.weights, optimised.biases, strict=True):
        linear = nn.Linear(*weight.shape[1:])
        linear.load_state_dict({"weight": weight[which].T, "bias": bias[which, 0]})
        norm = nn.LayerNorm(weight.shape[2], elementwise_affine=False)
        layers += [linear, norm if layer_norm else nn.Identity(), nn.ReLU()]
    return nn.Sequential(*layers[:-2])


class PlainSac:
    def __init__(self, agent, new_data):
        self.config = config = agent.policy.settings
        self.preprocessor, self.seen, self.updates = agent.policy.preprocessor, new_data.readings, 0
        spread = (new_data.rewards.var() + (0.1 * new_data.rewards.mean()) ** 2).sqrt()
        self.reward_unit = spread if config.scale_rewards else 1
        self.encoder = nn.ModuleList(Camera(each, config) for each in agent.policy.encoder.cameras)
        self.actor = mlp(agent.policy.actor.layers, 0, config.layer_norm)
        self.critics = nn.ModuleList(
            mlp(agent.critics.layers, i, config.layer_norm) for i in (0, 1)
        )
        self.target_encoder, self.target_critics = copy.deepcopy((self.encoder, self.critics))
        self.log_alpha = torch.tensor(config.initial_temperature).log().requires_grad_()
        self.critic_optimiser = torch.optim.Adam(
            [
                {"params": self.critics.parameters(), "lr": config.critic_rate},
                {"params": self.encoder.parameters(), "lr": config.encoder_rate},
            ]
        )
        self.actor_optimiser = torch.optim.Adam(self.actor.parameters(), config.actor_rate)
        self.alpha_optimiser = torch.optim.Adam(
            [self.log_alpha], config.temperature_rate, (0.5, 0.999)
        )

    def prepare(self, inputs):
        pictures = []
        for frames, seen, image in zip(
            inputs.frames, self.seen.frames, self.preprocessor.cameras.values(), strict=True
        ):
            dy, dx = self.config.margins(image)
            tops, lefts = (torch.randint(2 * margin + 1, (len(frames),)) for margin in (dy, dx))
            crops = [
                stack[:, top : top + image.height - 2 * dy, left : left + image.width - 2 * dx]
                for stack, top, left in zip(frames, tops, lefts, strict=True)
            ]
            pixels = self.normalise_colours(torch.stack(crops).float(), seen)
            pictures.append(pixels.permute(0, 1, 4, 2, 3).flatten(1, 2))
        state = (
            (inputs.state - self.seen.state.mean(0)) / (self.seen.state.std(0) + 1e-8)
            if self.preprocessor.state_size
            else inputs.state
        )
        return pictures, state.clamp(-5, 5)

    def normalise_colours(self, pixels, seen):
        if not self.config.whiten:
            return pixels / 255
        colours = seen.flatten(end_dim=-2).float()
        variances, axes = torch.linalg.eigh(torch.atleast_2d(colours.T.cov()))
        return (pixels - colours.mean(0)) @ axes @ torch.diag((variances + 8**2) ** -0.5) @ axes.T

    @staticmethod
    def encode(encoder, pictures, state, learning=False):
        encoder.train(learning)
        return torch.cat(
            [*(camera(p) for camera, p in zip(encoder, pictures, strict=True)), state], 1
        )

    def sample(self, features):
        mean, spread = self.actor(features).chunk(2, 1)
        log_std = -10 + 6 * (torch.tanh(spread + torch.tensor(2 / 3).atanh()) + 1)
        sample = mean + log_std.exp() * torch.randn(mean.shape)
        action = sample.tanh()
        log_prob = (
            Normal(mean, log_std.exp()).log_prob(sample)
            - (1 - sample.double().tanh() ** 2).log().float()
        )
        return action, log_prob.sum(1)

    def values(self, critics, features, action):
        return [critic(torch.cat([features, action], 1))[:, 0] for critic in critics]

    def update(self, batch):
        config, alpha = self.config, self.log_alpha.exp().item()
        features = self.encode(self.encoder, *self.prepare(batch.before), learning=True)
        with torch.no_grad():
            after = self.prepare(batch.after)
            next_features = self.encode(self.encoder, *after)
            action, log_prob = self.sample(next_features)
            target_encoder = self.target_encoder if config.encoder_tau < 1 else self.encoder
            values = self.values(self.target_critics, self.encode(target_encoder, *after), action)
            next_value = torch.min(*values) - alpha * log_prob
            target = batch.reward / self.reward_unit + batch.discount * next_value

        values = self.values(self.critics, features, batch.action)
        losses = {"critic_loss": sum(((value - target) ** 2).mean() for value in values)}
        descend(self.critic_optimiser, losses["critic_loss"])

        if self.updates % config.actor_every == 0:
            action, log_prob = self.sample(features.detach())
            values = self.values(self.critics, features.detach(), action)
            value = torch.min(*values)
            losses["actor_loss"], losses["entropy"] = (
                (alpha * log_prob - value).mean(),
                -log_prob.mean(),
            )
            descend(self.actor_optimiser, losses["actor_loss"])
            wanted = config.target_entropy * action.shape[1]
            descend(
                self.alpha_optimiser, (self.log_alpha.exp() * (-log_prob.detach() - wanted)).mean()
            )
            soft_update(self.target_critics, self.critics, config.critic_tau)
            soft_update(self.target_encoder, self.encoder, config.encoder_tau)
        self.updates += 1
        return {name: loss.item() for name, loss in losses.items()}

    def weights(self):
        """Return each part's weights under the optimised agent's names, and in its layout."""

        def stacked(prefix, networks):
            return {
                f"{prefix}.layers.weights.{i}": torch.stack(
                    [net[3 * i].weight.T for net in networks]
                )
                for i in range(3)
            }

        def convolutions(prefix, encoder):
            weights = encoder.named_parameters(prefix)
            return {name: weight for name, weight in weights if name.endswith("weight")}

        parts = {
            "actor": stacked("policy.actor", [self.actor]),
            "critics": stacked("critics", self.critics),
            "target critics": stacked("target_critics", self.target_critics),
            "temperature": {"log_temperature": self.log_alpha},
            "encoder": convolutions("policy.encoder.cameras", self.encoder),
        }
        if self.config.encoder_tau < 1:
            parts["target encoder"] = convolutions("target_encoder.cameras", self.target_encoder)
        return {part: weights for part, weights in parts.items() if weights}


def descend(optimiser, loss):
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


@torch.no_grad()
def soft_update(target, online, tau):
    for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
        slow.copy_(tau * fast + (1 - tau) * slow)
