"""Networks as users write them, with layers that no built-in network has."""

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(shape[0], 8, 5, 2), nn.BatchNorm2d(8), nn.GELU())
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Dropout2d(0.2))
        self.register_buffer("kept", torch.arange(8) % 4 > 0)

    def forward(self, images):
        maps = self.stem(images)
        maps = (maps + self.block(maps)) * self.kept[:, None, None]
        return nn.functional.max_pool2d(maps, 4)  # not flat


class Attention(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.patches = nn.Conv2d(shape[0], 8, 6, 6)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, images):
        return self.layer(self.patches(images).flatten(2).transpose(1, 2)).mean(1)


class Spectrum(nn.Module):
    """Only torch.export knows the Fourier transform."""

    def __init__(self, shape):
        super().__init__()
        self.head = nn.Linear(shape[2], 4)

    def forward(self, images):
        return self.head(torch.fft.fft(images.mean((1, 2))).real / 8)


class Branching(nn.Module):
    """No graph can hold an `if` on a value. A trace would keep only the usual side."""

    def __init__(self, shape):
        super().__init__()
        self.day, self.night = nn.Linear(shape[0], 4), nn.Linear(shape[0], 4)

    def forward(self, images):
        rows = [self.day(c) if c.mean() > 0.1 else self.night(c) for c in images.mean((2, 3))]
        return torch.stack(rows)


class Noisy(Branching):
    def forward(self, images):
        return 50 * torch.randn(len(images), 4)


class Gated(nn.Module):
    """For an actor or a critic."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(inputs, 64), nn.GLU(), nn.PReLU())
        self.head = nn.Linear(32, outputs)

    def forward(self, values):
        return self.head(self.layers(values))


class TooWide(Gated):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs + 1)
