"""What an emulator needs of a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar

from robolearn.testing.settings import EmulatorSettings, Switches


class Device(ABC):
    """It keeps its own time, so that it does the same however fast it is run."""

    usual_baud: ClassVar[int]
    tick: ClassVar[float] = 0.01  # seconds between calls of `advance`, at the most

    def __init__(self, settings: EmulatorSettings) -> None:
        self.switches: Switches = settings

    @abstractmethod
    def hear(self, data: bytes) -> list[bytes]:
        """Take bytes from the host, and return the packets that answer them."""

    @abstractmethod
    def advance(self, seconds: float) -> list[bytes]:
        """Let time pass, and return what it sends unasked."""

    def switch(self, switches: Switches) -> None:
        self.switches = switches
