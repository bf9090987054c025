"""The emulated devices, one module each. Here are their interface, settings and fault switches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field

from robolearn.core.settings import Count, Positive, Seed, Settings, Weight, as_list
from robolearn.robot.settings import ServoId

ServoIds = Annotated[list[ServoId], BeforeValidator(as_list)]


class Switches(Settings):
    """The settings that `robolearn emulate set` can change while an emulator runs."""

    latency: Weight = 0.0005
    """Seconds that a reply waits, beyond its time on the wire. An FTDI's default is 0.016."""
    fragments: Count = 2
    """The most pieces that a reply comes in."""
    corrupt: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of replies that have a bit flipped."""
    unplugged: bool = False
    """Take the port away."""
    odd_layout: bool = False
    """Answer as another firmware might, with longer packets."""
    silent: ServoIds = Field([])
    """The servos that do not answer. For the other devices, 1 silences the whole."""
    stalled: ServoIds = Field([])
    """The servos, or the wheels 1 and 2, that are blocked."""
    overloaded: ServoIds = Field([])
    """The servos or wheels that report an overload."""
    overheated: ServoIds = Field([])
    """The servos that are at 75 °C. For the Create, 1 is its battery."""
    cliff: bool = False
    """Put the Create at the top of a stair."""
    hand: bool = False
    """Move the limp joints from end to end and then home while a host reads them, to calibrate."""
    frozen: bool = False
    """Have the scene's camera repeat its last frame."""
    camera_rate: Annotated[Positive, Field(le=120)] = 30.0
    """The frames per second of the scene's cameras."""


class EmulatorSettings(Switches):
    link: str | None = None
    """Also make this path lead to the port. It stays valid after unplugging."""
    baud: Count | None = None
    """The speed that the device listens at, if not its usual one."""
    edge: Positive | None = None
    """End the Create's floor this many millimetres behind where it starts."""
    servos: Annotated[ServoIds, Field(min_length=1)] = Field([1, 2])
    """The IDs of the Dynamixel servos."""
    uncalibrated: bool = False
    """Give the SO-101's servos the ranges and offsets that they leave the factory with."""
    scene: bool = False
    """Have the SO-101 move a MuJoCo arm, with a wrist camera and a red cube."""
    push: bool = False
    """Make it the scene for pushing the cube onto a green target, filmed from the front."""
    clutter: bool = False
    """Give the scene a wooden table, and things, shadows and light that change each episode."""
    model: str | None = None
    """An MJCF file of the arm, with LeRobot's joint names, in place of the one of plain shapes."""
    camera_port: Annotated[int, Field(ge=0, le=65535)] = 7544
    """The loopback port of the scene's pictures: /wrist and /front as cameras, /side to watch."""
    seed: Seed | None = None
    """The seed of the faults and of where the cube lies."""


class Device(ABC):
    """An emulated device. It reads no clock, so it behaves the same however fast it is run."""

    default_baud: ClassVar[int]
    tick: ClassVar[float] = 0.01  # seconds between calls of `advance`, at the most

    def __init__(self, settings: EmulatorSettings) -> None:
        self.switches: Switches = settings

    @abstractmethod
    def receive(self, data: bytes) -> list[bytes]:
        """Take bytes from the host, and return the packets that answer them."""

    @abstractmethod
    def advance(self, seconds: float) -> list[bytes]:
        """Let time pass, and return the packets that the device sends by itself."""

    def switch(self, switches: Switches) -> None:
        self.switches = switches
