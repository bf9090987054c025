"""The serial robot: any firmware that speaks the protocol in docs/robots/serial.md."""

from __future__ import annotations

import itertools
import struct
from binascii import crc_hqx

import numpy as np

from robolearn.core.errors import Fault, InputError
from robolearn.core.interfaces import Reading
from robolearn.core.spec import Array, Box, Control, Limits, Spec
from robolearn.robot.drivers.hardware import HardwareRobot, closing_on_error
from robolearn.robot.drivers.serial_port import TIMEOUT, Framer, Line, Packet, Port
from robolearn.robot.settings import DriverSettings

BAUD = 115_200
VERSION = 1
DESCRIBE, ARM, READ, APPLY, STOP, HOME = range(1, 7)
REPLY = 0x80  # added to the request's code
FAULT = 0xFF  # answers any request, with text

OVERHEAD = 7  # bytes of a packet besides its data
CONTROLS: tuple[Control, ...] = ("velocity", "position")
# A description: version, control, whether it can home, actions, sensors, and time-out in ms.
HEAD = struct.Struct("<5BH")

BOOT_SECONDS = 3.0  # an Arduino restarts when its port is opened
_HOMING_SECONDS = 30.0
_CROSSING_SECONDS = 2.0  # from one end of a position's range to the other, by default
_SEE_PROTOCOL = "Make the firmware follow docs/robots/serial.md"


def encode(packet: Packet) -> bytes:
    body = bytes([len(packet.data), packet.id, packet.code]) + packet.data
    return SerialRobotFramer.header + body + crc_hqx(body, 0xFFFF).to_bytes(2, "little")


class SerialRobotFramer(Framer):
    header, prefix = b"RL", 3

    @staticmethod
    def size(prefix: bytes) -> int:
        return OVERHEAD + prefix[2]

    @staticmethod
    def parse(frame: bytes) -> Packet | None:
        is_valid = int.from_bytes(frame[-2:], "little") == crc_hqx(frame[2:-2], 0xFFFF)
        return Packet(frame[3], frame[4], frame[5:-2]) if is_valid else None


class SerialRobot(HardwareRobot):
    takes = ("port", "baud")
    line: Line

    def __init__(self, settings: DriverSettings) -> None:
        super().__init__(settings)
        settings.refuse("control")
        self.line = Line(Port(settings.port, settings.baud or BAUD), SerialRobotFramer)
        self._numbers = itertools.cycle(range(256))
        with closing_on_error(self.close):
            self.line.port.open()
            self._description = self._ask(DESCRIBE, timeout=BOOT_SECONDS)
            self._describe(self._description)

    def _describe(self, data: bytes) -> None:
        if data[:1] != bytes([VERSION]):
            cause = f"The firmware speaks version {data[0] if data else 0}, not {VERSION}"
            raise InputError(cause, "Upgrade the older of it and robolearn")
        try:
            _, control, homes, actions, self._sensors, milliseconds = HEAD.unpack_from(data)
            ranges = struct.unpack(f"<{2 * actions}f", data[HEAD.size :])
            control = CONTROLS[control]
        except (struct.error, IndexError) as error:
            cause = f"The firmware's description of {len(data)} bytes is malformed"
            raise InputError(cause, _SEE_PROTOCOL) from error
        if milliseconds / 1000 < 2 * self.period:
            cause = f"The firmware's time-out of {milliseconds} ms is less than two periods"
            raise InputError(cause, "Lengthen it, or lower --period")
        unbounded = Box([-np.inf] * self._sensors, [np.inf] * self._sensors)
        self.spec = Spec({"sensors": unbounded}, Box(ranges[::2], ranges[1::2]), self.period)
        if homes:
            self.resets, self.default_reset = {"home": lambda _: self._go_home()}, "home"
        settings, default_speed = self.settings, None
        if control == "position":
            default_speed = (np.subtract(ranges[1::2], ranges[::2]) / _CROSSING_SECONDS).tolist()
        self.limits = Limits(
            control,
            "sensors" if self._sensors >= actions else None,
            settings.min_position,
            settings.max_position,
            settings.max_speed or default_speed,
            settings.max_change,
            self._sensor_age,
        )

    def _ask(
        self, code: int, data: bytes = b"", size: int | None = None, timeout: float = TIMEOUT
    ) -> bytes:
        """Send a request until it is answered. `size` is that of the reply's data, if known."""
        request = Packet(next(self._numbers), code, data)
        for _ in self.line.attempts(timeout):
            for reply in self.line.exchange(encode(request), OVERHEAD + (size or 0)):
                if reply[:2] == (request.id, FAULT):
                    text = "".join(filter(str.isprintable, reply.data.decode(errors="replace")))
                    raise Fault(f"The robot says: {text}", "Fix what its firmware reports")
                if reply[:2] != (request.id, code + REPLY):
                    continue
                if size not in (None, len(reply.data)):
                    cause = f"The firmware answers with {len(reply.data)} bytes, not {size}"
                    raise Fault(cause, _SEE_PROTOCOL)
                return reply.data
        cause = f"There is no valid answer on {self.line.port.path}"
        raise Fault(cause, "Check the cable, the firmware and --baud")

    def _floats(self, code: int, data: bytes, count: int) -> Array:
        return np.frombuffer(self._ask(code, data, 4 * count), "<f4")

    def _engage(self) -> None:
        if not self.line.port.is_plugged:
            self.line.port.open()
        if self._ask(DESCRIBE, b"", len(self._description), BOOT_SECONDS) != self._description:
            raise Fault("The firmware now describes another robot", "Plug in the first one")
        self._ask(ARM, size=0)

    def _read(self) -> Reading:
        return Reading({"sensors": self._floats(READ, b"", self._sensors)})

    def _apply(self, action: Array) -> Array:
        return self._floats(APPLY, action.astype("<f4").tobytes(), len(action))

    def _idle_action(self) -> Array:
        if self.limits.control != "position":
            return super()._idle_action()
        return self._floats(READ, b"", self._sensors)[: self.spec.action.shape[0]]

    def _stop(self) -> None:
        self._ask(STOP, size=0)

    def _go_home(self) -> None:
        for _ in self._ticks(_HOMING_SECONDS):
            with self._lock:
                if not self._may_move or self._ask(HOME, size=1) != b"\0":
                    return
        if self._may_move:
            raise Fault(f"The robot is not home after {_HOMING_SECONDS:g} s", "Clear its way")

    def close(self) -> None:
        self.line.port.close()
