"""SAC-RAD written for clarity and not for speed: the reference that the tuned update must match.

It borrows the tuned agent's starting weights, and draws random numbers in the same order.
"""

import copy

import torch
from torch import nn
from torch.distributions import Normal

from robolearn.nets.crop import margins


class Camera(nn.Module):
    def __init__(self, tuned, config):
        super().__init__()
        self.convolutions = copy.deepcopy(tuned.convolutions).to(
            memory_format=torch.contiguous_format
        )
        self.sharpness = config.sharpness
        self.contrast, self.mean, self.variance = config.contrast, 0, 1

    def forward(self, pixels):
        maps = self.convolutions[0](pixels)
        for layer in self.convolutions[1:]:
            maps = layer(maps.relu())
        if self.contrast:
            maps = abs(maps - maps.mean((2, 3), keepdim=True))
        height, width = maps.shape[2:]
        attention = (maps * self.sharpness).flatten(2).softmax(2).reshape(maps.shape)
        y = (attention.sum(3) * torch.linspace(-1, 1, height)).sum(2)
        x = (attention.sum(2) * torch.linspace(-1, 1, width)).sum(2)
        points = torch.stack([y, x], 2).flatten(1)
        if not self.contrast:
            return points
        features = torch.cat([points, (maps**2).mean((2, 3)).sqrt()], 1)
        if self.training:
            self.mean = 0.95 * self.mean + 0.05 * features.detach().mean(0)
            self.variance = 0.95 * self.variance + 0.05 * features.detach().var(0)
        return 0.3 * (features - self.mean) / (self.variance + 1e-4) ** 0.5


def perceptron(tuned, which, config):
    layers = []
    for weight, bias in zip(tuned.weights, tuned.biases, strict=True):
        linear = nn.Linear(*weight.shape[1:])
        linear.load_state_dict({"weight": weight[which].T, "bias": bias[which, 0]})
        norm = nn.LayerNorm(config.width, elementwise_affine=False)
        layers += [linear, norm if config.layer_norm else nn.Identity(), nn.ReLU()]
    return nn.Sequential(*layers[:-2])


class PlainSac:
    def __init__(self, agent, seen):
        self.config = config = agent.policy.settings
        self.view, self.seen, self.updates = agent.policy.view, seen, 0
        self.encoder = nn.ModuleList(Camera(each, config) for each in agent.policy.encoder.cameras)
        self.actor = perceptron(agent.policy.actor.layers, 0, config)
        self.critics = nn.ModuleList(perceptron(agent.critics.layers, i, config) for i in (0, 1))
        self.target_encoder, self.target_critics = copy.deepcopy((self.encoder, self.critics))
        self.log_alpha = torch.tensor(config.initial_temperature).log().requires_grad_()
        self.critic_optimiser = torch.optim.AdamW(
            [
                {"params": self.critics.parameters(), "lr": config.critic_rate},
                {"params": self.encoder.parameters(), "lr": config.encoder_rate, "weight_decay": 0},
            ]
        )
        self.actor_optimiser = torch.optim.Adam(self.actor.parameters(), config.actor_rate)
        self.alpha_optimiser = torch.optim.Adam(
            [self.log_alpha], config.temperature_rate, (0.5, 0.999)
        )

    def prepare(self, inputs):
        pictures = []
        for frames, seen, image in zip(
            inputs.frames, self.seen.frames, self.view.cameras.values(), strict=True
        ):
            dy, dx = margins(image, self.config.crop)
            tops, lefts = (torch.randint(2 * margin + 1, (len(frames),)) for margin in (dy, dx))
            crops = [
                stack[:, top : top + image.height - 2 * dy, left : left + image.width - 2 * dx]
                for stack, top, left in zip(frames, tops, lefts, strict=True)
            ]
            pixels = self.normalise_colours(torch.stack(crops).float(), seen)
            pictures.append(pixels.permute(0, 1, 4, 2, 3).flatten(1, 2))
        state = (
            (inputs.state - self.seen.state.mean(0)) / (self.seen.state.std(0) + 1e-8)
            if self.view.state_size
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
        return [
            critic(torch.cat([features, action * self.config.action_gain], 1))[:, 0]
            for critic in critics
        ]

    def update(self, batch):
        config, alpha = self.config, self.log_alpha.exp().item()
        boldness = (
            max(0, 1 - (self.updates / config.bold_updates) ** 2) if config.bold_updates else 0
        )
        speed = 1 + 2 * boldness
        self.critic_optimiser.param_groups[0].update(
            lr=speed * config.critic_rate, weight_decay=0.3 * boldness
        )
        self.actor_optimiser.param_groups[0].update(lr=speed * config.actor_rate)
        with torch.no_grad():
            after = self.prepare(batch.after)
            action, log_prob = self.sample(self.encode(self.encoder, *after))
            target_encoder = self.target_encoder if config.encoder_tau < 1 else self.encoder
            values = self.values(self.target_critics, self.encode(target_encoder, *after), action)
            target = batch.reward + batch.discount * (torch.min(*values) - alpha * log_prob)

        features = self.encode(self.encoder, *self.prepare(batch.before), learning=True)
        values = self.values(self.critics, features, batch.action)
        losses = {"critic_loss": sum(((value - target) ** 2).mean() for value in values)}
        descend(self.critic_optimiser, losses["critic_loss"])

        if self.updates % config.actor_every == 0:
            action, log_prob = self.sample(features.detach())
            value = torch.min(*self.values(self.critics, features.detach(), action))
            losses["actor_loss"], losses["entropy"] = (
                (alpha * log_prob - value).mean(),
                -log_prob.mean(),
            )
            descend(self.actor_optimiser, losses["actor_loss"])
            wanted = config.target_entropy * action.shape[1]
            descend(
                self.alpha_optimiser, (self.log_alpha.exp() * (-log_prob.detach() - wanted)).mean()
            )
            average(self.target_critics, self.critics, speed * config.critic_tau)
            average(self.target_encoder, self.encoder, config.encoder_tau)
        self.updates += 1
        return {name: loss.item() for name, loss in losses.items()}

    def weights(self):
        """Return each part's weights under the tuned agent's names, and in its layout."""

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
def average(target, online, tau):
    for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
        slow.copy_(tau * fast + (1 - tau) * slow)
