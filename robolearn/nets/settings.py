"""The settings that a policy carries with it: all it takes to rebuild it from its tensors."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from robolearn.core.settings import Settings, Share, Weight
from robolearn.core.spec import Spec
from robolearn.data.preprocessing import Frozen, Preprocessor

Width = Annotated[int, Field(ge=1, le=4096)]


class PolicySettings(Settings):
    image_size: Annotated[int, Field(ge=4, le=1024)] = 48
    """Shrink frames to about this many pixels squared, in their own proportions."""
    frame_stack: Annotated[int, Field(ge=1, le=16)] = 1
    """How many of each camera's newest frames the policy sees."""
    action_history: Annotated[int, Field(ge=0, le=64)] = 0
    """How many of the last applied actions join the state. Cover the robot's delay in steps."""
    crop: Annotated[float, Field(ge=0, le=0.25)] = 0.01
    """The share of a frame that random crops take off each side: at least a pixel, unless 0."""
    whiten: bool = True
    """Decorrelate colours as seen during the warm-up, so that a rare colour stands out."""
    keypoints: Literal["blobs", "softmax", "maps"] = "blobs"
    """What a channel reports: the centre and size of what it sees, its peak, or its whole map."""
    channels: Annotated[int, Field(ge=1, le=512)] = 16
    """Channels of each convolution, and so keypoints for each camera."""
    strides: Annotated[
        list[Annotated[int, Field(ge=1, le=4)]], Field(min_length=1, max_length=8)
    ] = Field([2, 2])
    """The stride of each 3x3 convolution."""
    padding: bool = True
    """Pad convolutions, so that keypoints can reach the edges of the frame."""
    pretrained: str | None = None
    """Also see through this frozen ResNet-18: timm/resnet18.a1_in1k, or a folder that holds it."""
    width: Width = 128
    """Units in each hidden layer of the actor and the critics."""
    depth: Annotated[int, Field(ge=1, le=8)] = 2
    """How many hidden layers they have."""
    layer_norm: bool = True
    """Normalise the hidden layers."""

    def preprocessor(self, spec: Spec, frozen: Frozen | None) -> Preprocessor:
        return Preprocessor(spec, self.image_size, self.frame_stack, self.action_history, frozen)


class SquashedSettings(PolicySettings):
    noise_correlation: Annotated[float, Field(ge=0, lt=1)] = 0.85
    """How much exploration noise carries over from one step to the next."""


class DeterministicSettings(PolicySettings):
    noise: Literal["ou", "gaussian"] = "ou"
    """Exploration noise: an Ornstein-Uhlenbeck process for each robot, or independent draws."""
    noise_scale: Weight = 0.05
    """The deviation of each draw, as a share of the action's range."""
    noise_reversion: Share = 0.15
    """How far Ornstein-Uhlenbeck noise falls back to zero in each step."""


class SequentialSettings(PolicySettings):
    recurrent: bool = True
    """Carry a memory, of a gated recurrent unit, through each episode."""
    autoregressive: bool = True
    """Make each choice knowing those before it in the same action."""
