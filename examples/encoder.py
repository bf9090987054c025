"""An image encoder of your own: any torch module that maps images to features.

cd examples
robolearn train ../runs/mine --robot sim-reach --encoder encoder:SmallCnn
robolearn eval ../runs/mine
robolearn export ../runs/mine --output mine.onnx
"""

from torch import Tensor, nn


class SmallCnn(nn.Module):
    """Built once for each camera. A stack of frames arrives as more channels."""

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__()
        channels, _height, _width = shape
        self.layers = nn.Sequential(
            nn.Conv2d(channels, 16, 4, stride=2),
            nn.GroupNorm(4, 16),
            nn.SiLU(),
            nn.Conv2d(16, 16, 3, stride=2),
            nn.SiLU(),
            nn.Flatten(),
            nn.LazyLinear(32),
            nn.LayerNorm(32),
            nn.Tanh(),
        )

    def forward(self, images: Tensor) -> Tensor:
        """Map (batch, channels, height, width), from 0 to 1, to (batch, features)."""
        return self.layers(images)
