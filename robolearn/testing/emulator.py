"""`robolearn emulate`: an emulated device behind a pseudo-terminal, with fault switches."""

from __future__ import annotations

import itertools
import json
import math
import os
import random
import select
import termios
import threading
import time
import tty
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from robolearn.core.errors import InputError
from robolearn.core.files import Lock
from robolearn.core.process import Shutdown
from robolearn.testing.devices import Device, EmulatorSettings, Switches
from robolearn.testing.devices.create2 import Create2
from robolearn.testing.devices.dynamixel import Dynamixel
from robolearn.testing.devices.serial_robot import SerialRobot
from robolearn.testing.devices.so101 import So101
from robolearn.wire import control
from robolearn.wire.endpoint import Endpoint, runtime_folder
from robolearn.wire.sockets import socket_lock

_BITS_PER_BYTE = 10

DEVICES: Mapping[str, Callable[[EmulatorSettings], Device]] = {
    "so101": So101,
    "dynamixel": Dynamixel,
    "create2": Create2,
    "serial": SerialRobot,
}
_LONGEST_STEP = 0.1  # seconds; if this process was stopped for longer, so was the device


class Cable:
    """A pseudo-terminal that delays, splits and corrupts replies as a USB serial adapter can."""

    def __init__(self, baud: int, links: Sequence[Path], seed: int | None) -> None:
        self._speed = getattr(termios, f"B{baud}", None)
        if self._speed is None:
            raise InputError(f"A terminal has no speed of {baud} baud", "Give one such as 57600")
        self._byte_seconds, self._links = _BITS_PER_BYTE / baud, links
        self._rng = random.Random(seed)
        self._pieces: deque[tuple[float, bytes]] = deque()
        self._ends: tuple[int, ...] = ()
        self._free_at = 0.0
        for link in links:
            if link.exists() and not link.is_symlink():
                raise InputError(f"{link} exists already", "Give --link another path")
        self.plug()

    def plug(self) -> None:
        if self._ends:
            return
        self._ends = ours, theirs = os.openpty()  # theirs stays open, or ours would hang up
        tty.setraw(theirs)
        os.set_blocking(ours, False)
        self.path = os.ttyname(theirs)
        self._set_up = termios.tcgetattr(theirs)[5]
        for link in self._links:
            try:
                link.unlink(missing_ok=True)
                link.symlink_to(self.path)
            except OSError as error:
                cause = f"Cannot make the link {link}: {error.strerror}"
                raise InputError(cause, "Give --link another path") from error

    def unplug(self) -> None:
        for link in self._links:
            link.unlink(missing_ok=True)
        for end in self._ends:
            os.close(end)
        self._ends = ()
        self._pieces.clear()

    def receive(self, timeout: float) -> bytes:
        """Wait for bytes from the host, and deliver the replies that are due meanwhile."""
        due = self._pieces[0][0] if self._pieces else math.inf
        timeout = max(0.0, min(timeout, due - time.monotonic()))
        is_ready = select.select(self._ends[:1], [], [], timeout)[0]
        while self._pieces and self._pieces[0][0] <= time.monotonic():
            with suppress(BlockingIOError):  # nobody has read for a while
                os.write(self._ends[0], self._pieces.popleft()[1])
        if not is_ready:
            return b""
        data = os.read(self._ends[0], 4096)
        self._free_at = max(self._free_at, time.monotonic()) + len(data) * self._byte_seconds
        return data if termios.tcgetattr(self._ends[1])[5] in (self._speed, self._set_up) else b""

    def send(self, packets: Sequence[bytes], switches: Switches) -> None:
        rng, data = self._rng, bytearray()
        for packet in packets:
            data += packet
            if rng.random() < switches.corrupt:
                data[-1 - rng.randrange(len(packet))] ^= 1 << rng.randrange(8)
        if not (data and self._ends):
            return
        start = max(self._free_at, time.monotonic())
        self._free_at = start + len(data) * self._byte_seconds
        cuts = sorted({0, len(data), *rng.choices(range(len(data)), k=switches.fragments - 1)})
        for begin, end in pairwise(cuts):
            due = start + end * self._byte_seconds + switches.latency
            self._pieces.append((due, bytes(data[begin:end])))


class Emulator:
    """Runs a device. `port` is a link that survives unplugging, like one in /dev/serial/by-id."""

    def __init__(self, name: str, settings: EmulatorSettings, shutdown: Shutdown) -> None:
        self.device, self._shutdown = DEVICES[name](settings), shutdown
        self._lock = threading.Lock()
        self.camera: str | None = None
        with ExitStack() as stack:
            self.port = stack.enter_context(_free_name(name))
            if settings.scene or settings.push or settings.clutter or settings.model:
                self.camera = stack.enter_context(self._scene(settings))
            links = [self.port, *([Path(settings.link).expanduser()] if settings.link else [])]
            self.cable = Cable(settings.baud or self.device.default_baud, links, settings.seed)
            stack.callback(self.cable.unplug)
            stack.enter_context(control.listening(_socket(self.port), self._command, shutdown))
            self.close = stack.pop_all().close

    @contextmanager
    def _scene(self, settings: EmulatorSettings) -> Iterator[str]:
        if not isinstance(self.device, So101):
            raise InputError("Only the SO-101 has a scene", "Leave out --scene, --push and --model")
        from robolearn.testing.scene import Renderer, World

        world = World(self.device.motors, settings)
        self.device.physics = world.advance
        renderer = Renderer(world, settings.camera_port, lambda: self.device.switches)
        with closing(renderer):
            yield renderer.site.url + ("front" if settings.push else "wrist")

    def switch(self, **changes: Any) -> None:
        with self._lock:
            now = Switches.pick(self.device.switches.model_dump())
            self.device.switch(Switches.parse(now | changes))

    def run(self) -> None:
        device, cable, then = self.device, self.cable, time.monotonic()
        while not self._shutdown.requested:
            cable.unplug() if device.switches.unplugged else cable.plug()
            received = cable.receive(then + device.tick - time.monotonic())
            now = time.monotonic()
            if received or now >= then + device.tick:
                with self._lock:
                    packets = device.advance(min(now - then, _LONGEST_STEP))
                    packets += device.receive(received) if received else []
                cable.send(packets, device.switches)
                then = now
        self._shutdown.check()

    def _command(self, verb: str, changes: str) -> str:
        self.switch(**json.loads(changes))
        switches = Switches.pick(self.device.switches.model_dump())
        return json.dumps({"camera": self.camera, "switches": switches})


class Running(NamedTuple):
    """An emulator in another process."""

    port: Path

    def switch(self, **changes: Any) -> dict[str, Any]:
        """Change its switches, and return all of them with the address of its camera."""
        return json.loads(control.ask_one(_socket(self.port), "set", json.dumps(changes), 2.0))


def running_emulators() -> list[Running]:
    sockets = sorted(runtime_folder().glob("emulated-*.control"))
    return [Running(p.with_suffix("")) for p in sockets if socket_lock(p).holder() is not None]


def emulator_at(port: str) -> Running | None:
    wanted = Path(port).expanduser().resolve()
    return next((each for each in running_emulators() if each.port.resolve() == wanted), None)


def _socket(port: Path) -> Endpoint:
    return Endpoint.local(port.with_suffix(".control"))


@contextmanager
def _free_name(device: str) -> Iterator[Path]:
    for number in itertools.count(1):
        port = runtime_folder() / f"emulated-{device}{f'-{number}' * (number > 1)}"
        if (lock := Lock(port.with_suffix(".lock"))).acquire():
            break
    try:
        yield port
    finally:
        lock.release()
