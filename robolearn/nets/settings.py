"""The settings that a policy carries with it: all it takes to rebuild it from its tensors."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from robolearn.core.settings import Settings

KIND = "squashed-gaussian"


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
    keypoints: Literal["blobs", "softmax"] = "blobs"
    """What a channel reports: the centre and size of all that it sees, or where it peaks."""
    channels: Annotated[int, Field(ge=1, le=512)] = 16
    """Channels of each convolution, and so keypoints for each camera."""
    strides: Annotated[
        list[Annotated[int, Field(ge=1, le=4)]], Field(min_length=1, max_length=8)
    ] = Field([2, 2])
    """The stride of each 3x3 convolution."""
    padding: bool = True
    """Pad convolutions, so that keypoints can reach the edges of the frame."""
    width: Annotated[int, Field(ge=1, le=4096)] = 128
    """Units in each of the two hidden layers of the actor and the critics."""
    layer_norm: bool = True
    """Normalise the hidden layers."""
    noise_correlation: Annotated[float, Field(ge=0, lt=1)] = 0.85
    """How much exploration noise carries over from one step to the next."""
