"""The settings that describe a policy's network. This module imports no torch."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from robolearn.core.errors import InputError
from robolearn.core.settings import Settings, Share, Weight
from robolearn.core.spec import Image, Spec
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.preprocessing import FrozenEncoder, Preprocessor

Width = Annotated[int, Field(ge=1, le=4096)]

# The built-in networks. Any other is found as an entry point, or as module:Class.
ENCODERS = {
    "heatmaps": "robolearn.nets.heatmaps:Heatmaps",
    "keypoints": "robolearn.nets.encoders:Keypoints",
}
MLPS = {"mlp": "robolearn.nets.mlp:MlpEnsemble"}


class PolicySettings(Settings):
    encoder: str = "keypoints"
    """The image encoder (feature extractor): heatmaps, keypoints, a plug-in or module:Class."""
    actor: str = "mlp"
    """The actor's network: mlp, an entry point or module:Class."""
    critic: str = "mlp"
    """The network of the critics or the value function: mlp, an entry point or module:Class."""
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
    channels: Annotated[int, Field(ge=1, le=512)] = 16
    """Channels of each convolution. The heatmaps encoder doubles them in its second."""
    reward_maps: Annotated[int, Field(ge=1, le=64)] = 3
    """How many heat maps of each camera learn to find what predicts the reward."""
    landmarks: Annotated[int, Field(ge=0, le=64)] = 0
    """How many heat maps of each camera learn to follow what moves, with no need of a reward."""
    keypoints: Literal["blobs", "softmax", "maps"] = "blobs"
    """What a channel of the keypoints encoder reports: a centre and size, a peak, or its map."""
    strides: Annotated[
        list[Annotated[int, Field(ge=1, le=4)]], Field(min_length=1, max_length=8)
    ] = Field([2, 2])
    """The stride of each 3x3 convolution of the keypoints encoder."""
    padding: bool = True
    """Pad its convolutions, so that keypoints can reach the edges of the frame."""
    pretrained: str | None = None
    """Add the features of a frozen ResNet-18: timm/resnet18.a1_in1k, or a folder that holds it."""
    width: Width = 128
    """Units in each hidden layer of the actor and the critics."""
    depth: Annotated[int, Field(ge=1, le=8)] = 2
    """How many hidden layers they have."""
    layer_norm: bool = True
    """Normalise the hidden layers."""

    def preprocessor(self, spec: Spec, frozen: FrozenEncoder | None) -> Preprocessor:
        return Preprocessor(spec, self.image_size, self.frame_stack, self.action_history, frozen)

    def margins(self, image: Image) -> tuple[int, int]:
        """Return the pixels that cropping takes off each side, vertically and horizontally."""
        top, left = (
            min(max(1, round(self.crop * side)), side // 4) if self.crop else 0
            for side in (image.height, image.width)
        )
        return top, left

    def cropped(self, image: Image) -> tuple[int, int]:
        top, left = self.margins(image)
        return image.height - 2 * top, image.width - 2 * left

    @property
    def user_networks(self) -> dict[str, str]:
        """The settings that name code from outside robolearn which acting depends on."""
        named = {"encoder": (self.encoder, ENCODERS), "actor": (self.actor, MLPS)}
        return {key: name for key, (name, built_in) in named.items() if name not in built_in}


class SquashedSettings(PolicySettings):
    noise_correlation: Annotated[float, Field(ge=0, lt=1)] = 0.85
    """How much exploration noise carries over from one step to the next."""


class Ur5Settings(SquashedSettings):
    """For a network that was imported from ur5_async_rl, where a margin may round to zero."""

    def margins(self, image: Image) -> tuple[int, int]:
        return round(self.crop * image.height), round(self.crop * image.width)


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


# By the `kind` in a manifest's description of its policy.
KINDS: dict[str, type[PolicySettings]] = {
    "squashed-gaussian": SquashedSettings,
    "deterministic": DeterministicSettings,
    "clipped-gaussian": PolicySettings,
    "categorical": PolicySettings,
    "sequential": SequentialSettings,
}
UR5_GRID = "encoder.cameras.0.places"  # only an imported network stores this tensor


def settings_of(checkpoint: Checkpoint, name: str) -> PolicySettings:
    described = dict(checkpoint.manifest.policy)
    if (kind := str(described.pop("kind", None))) not in KINDS:
        raise InputError(f"{name} holds a policy of the kind {kind}", "Upgrade robolearn")
    described.pop("features", None)
    try:
        is_imported = UR5_GRID in checkpoint.policy_tensors
        return (Ur5Settings if is_imported else KINDS[kind]).parse(described)
    except InputError as error:
        raise not_as_described(name, error.cause) from error


def not_as_described(name: str, cause: str) -> InputError:
    return InputError(
        f"{name} does not hold the network that it describes ({' '.join(cause.split())[:300]})",
        "Use another checkpoint",
    )
