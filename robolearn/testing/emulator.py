"""`robolearn emulate`: a device at the end of a cable, with switches for its faults."""

from __future__ import annotations

import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from robolearn.core.errors import InputError
from robolearn.core.files import Lock
from robolearn.core.process import Shutdown
from robolearn.testing.cable import Cable
from robolearn.testing.devices.create2 import Create2
from robolearn.testing.devices.device import Device, EmulatorSettings, Switches
from robolearn.testing.devices.dynamixel import Dynamixel
from robolearn.testing.devices.serial_robot import SerialRobot
from robolearn.testing.devices.so101 import So101
from robolearn.wire import control
from robolearn.wire.endpoint import Endpoint, runtime_folder
from robolearn.wire.sockets import socket_lock

DEVICES: Mapping[str, Callable[[EmulatorSettings], Device]] = {
    "so101": So101,
    "dynamixel": Dynamixel,
    "create2": Create2,
    "serial": SerialRobot,
}
_LONGEST_STEP = 0.1  # seconds; if this process was stopped for longer, so was the device


class Emulator:
    """Its `port` is a link that outlasts unplugging, as one in /dev/serial/by-id does."""

    def __init__(self, name: str, settings: EmulatorSettings, shutdown: Shutdown) -> None:
        self.device, self._shutdown = DEVICES[name](settings), shutdown
        self._lock = threading.Lock()
        self.camera: str | None = None
        with ExitStack() as stack:
            self.port = stack.enter_context(_free_name(name))
            if settings.scene or settings.push or settings.model:
                self.camera = stack.enter_context(self._scene(settings))
            links = [self.port, *([Path(settings.link).expanduser()] if settings.link else [])]
            self.cable = Cable(settings.baud or self.device.usual_baud, links, settings.seed)
            stack.callback(self.cable.unplug)
            stack.enter_context(control.listening(_socket(self.port), self._command, shutdown))
            self.close = stack.pop_all().close

    @contextmanager
    def _scene(self, settings: EmulatorSettings) -> Iterator[str]:
        if not isinstance(self.device, So101):
            raise InputError("Only the SO-101 has a scene", "Leave out --scene, --push and --model")
        from robolearn.testing.scene.renderer import Renderer
        from robolearn.testing.scene.world import World

        world = World(self.device.motors, settings)
        self.device.physics = world.advance
        with closing(Renderer(world, settings.camera_port, lambda: self.device.switches)) as studio:
            yield studio.site.url + ("front" if settings.push else "wrist")

    def switch(self, **changes: Any) -> None:
        with self._lock:
            now = Switches.pick(self.device.switches.model_dump())
            self.device.switch(Switches.parse(now | changes))

    def run(self) -> None:
        device, cable, then = self.device, self.cable, time.monotonic()
        while not self._shutdown.requested:
            cable.unplug() if device.switches.unplugged else cable.plug()
            heard = cable.receive(then + device.tick - time.monotonic())
            now = time.monotonic()
            if heard or now >= then + device.tick:
                with self._lock:
                    packets = device.advance(min(now - then, _LONGEST_STEP))
                    packets += device.hear(heard) if heard else []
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
        """Return the address of its camera, and its switches."""
        return json.loads(control.ask_one(_socket(self.port), "set", json.dumps(changes), 2.0))


def running_emulators() -> list[Running]:
    ports = (path.with_suffix("") for path in sorted(runtime_folder().glob("emulated-*.control")))
    return [
        Running(p) for p in ports if socket_lock(p.with_suffix(".control")).holder() is not None
    ]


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
