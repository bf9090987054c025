"""The commands that set up a robot: `init`, `calibrate`, `doctor`, `emulate` and `check`."""

from __future__ import annotations

import json
import logging
import os
import select
import shlex
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any

from robolearn.cli.flags import Parser, show
from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.process import Shutdown, settle
from robolearn.core.settings import read_settings
from robolearn.robot.settings import DriverSettings
from robolearn.telemetry.diagnostics import Finding
from robolearn.testing.conformance import ClientCheck, check_robot
from robolearn.testing.devices import EmulatorSettings, Switches
from robolearn.testing.emulator import DEVICES, Emulator, Running, emulator_at, running_emulators
from robolearn.tools.calibrate import calibrate, restore
from robolearn.tools.doctor import Doctor, DoctorSettings
from robolearn.tools.init import ROBOTS, find_cameras, find_ports, write_config
from robolearn.wire.endpoint import DEFAULT_SERVER, Endpoint
from robolearn.wire.sockets import Router

log = logging.getLogger(__name__)
_POLL = 0.02
_SECONDS_TO_CONNECT = 120


def init_command(parser: Parser, arguments: list[str]) -> None:
    about = "The config to write. Default: robot.toml."
    parser.add_argument("file", nargs="?", default="robot.toml", metavar="FILE", help=about)
    about = f"The driver, if the port's adapter does not tell: {', '.join(ROBOTS)}."
    parser.add_argument("--robot", type=str.lower, choices=ROBOTS, help=about)
    parser.add_argument("--port", help="Its serial port, if there are several.")
    parsed = parser.parse_args(arguments)
    ports, cameras, path = list(find_ports()), list(find_cameras()), Path(parsed.file)
    for kind, each in [*(("port", p) for p in ports), *(("camera", c) for c in cameras)]:
        print(f"{kind:8}{each.path}  ({', '.join(filter(None, (each.about, each.robot)))})")
    ours, theirs = write_config(path, ports, cameras, parsed.port, parsed.robot)
    config = f"--config {shlex.quote(parsed.file)}"
    print(f"\nWrote {path}. Look through it, and then:")
    if theirs:
        print(f"  robolearn calibrate {config} --keep-ranges   # they are those of {theirs}")
    elif ours:
        print(f"  robolearn calibrate {config}")
    print(f"  robolearn doctor {config}\n  robolearn train runs/first {config}")


def calibrate_command(parser: Parser, arguments: list[str]) -> None:
    about = "Record only the home. The servos keep their ranges, so LeRobot's file stays valid."
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--keep-ranges", action="store_true", help=about)
    about = "Put this earlier calibration back into the servos, and into --calibration."
    instead.add_argument("--restore", metavar="FILE", help=about)
    parser.add_settings(DriverSettings)
    parsed = parser.parse_args(arguments)
    if "robot" not in (values := parser.values(parsed)):
        remedy = "Add the --config that you train with, or --robot, --port and --calibration"
        raise InputError("No arm is named", remedy)
    settings = DriverSettings.parse(values)
    emulator = emulator_at(settings.port) if settings.port else None
    person = _EmulatedUser(emulator) if emulator else _User()
    if parsed.restore is None:
        outcome = calibrate(settings, person, parsed.keep_ranges)
    else:
        outcome = restore(settings, person, parsed.restore)
        print(f"The servos have the calibration of {parsed.restore}.")
    for path in outcome.kept:
        print(f"What it replaces is kept, and `--restore {shlex.quote(str(path))}` puts it back.")
    if outcome.written:
        print(f"Wrote {outcome.written}.")
    elif parsed.restore is None:
        print(f"{settings.calibration} has just these values already.")
    if any(servo.home is None for servo in outcome.calibration.values()):
        print("It has no home: record one with --keep-ranges.")
    print("The arm is limp: lay it down before you let go.")


class _User:
    _shown = ""

    def do(self, task: str, sweeps: bool = False) -> Iterator[None]:
        print(f"{task}, then press Enter.", flush=True)
        while not select.select([0], [], [], _POLL)[0]:
            yield
        while (typed := os.read(0, 1)) != b"\n":
            if not typed:
                raise InputError("Nobody is there to move the arm", "Run this in a terminal")
        self._finish()

    def show(self, spans: Mapping[str, float]) -> None:
        self._shown = "  ".join(f"{name} {span:.0f}°" for name, span in spans.items())
        if sys.stdout.isatty():
            print(f"\r{self._shown[: os.get_terminal_size().columns - 1]}", end="", flush=True)

    def _finish(self) -> None:
        if self._shown:
            print(f"\r{self._shown}")
        self._shown = ""


class _EmulatedUser(_User):
    """An emulated arm cannot be moved by hand, so the emulator moves it."""

    def __init__(self, emulator: Running) -> None:
        self._emulator = emulator

    def do(self, task: str, sweeps: bool = False) -> Iterator[None]:
        print(f"{task}. (The emulator does that.)", flush=True)
        self._emulator.switch(hand=sweeps)
        while self._emulator.switch()["switches"]["hand"]:
            time.sleep(_POLL)
            yield
        self._finish()


def doctor_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_json()
    parser.add_settings(DoctorSettings)
    parsed = parser.parse_args(arguments)
    doctor = Doctor(parser.values(parsed, takes_algorithm=True))
    _report(doctor.findings(), parsed.json, doctor.figures)


def emulate_command(parser: Parser, arguments: list[str]) -> None:
    about = f"One of {', '.join(DEVICES)}. Or `set KEY=VALUE`, to switch a running one's faults."
    parser.add_argument("device", type=str.lower, choices=DEVICES, metavar="DEVICE", help=about)
    parsed, settings = parser.parse_settings(EmulatorSettings, arguments)
    with closing(Emulator(parsed.device, settings, Shutdown().on_signals())) as emulator:
        print(emulator.cable.path, flush=True)
        log.info("also at %s, where `robolearn init` finds it", emulator.port)
        if camera := emulator.camera:
            log.info("its camera is %s; watch at %s", camera, camera.replace("wrist", "side"))
        settle()
        return emulator.run()


def emulate_set_command(parser: Parser, arguments: list[str]) -> None:
    about = (
        f"Such as stalled=3, stalled=[] or frozen=true. Keys: {', '.join(Switches.model_fields)}."
    )
    parser.add_argument("changes", nargs="+", metavar="KEY=VALUE", help=about)
    parser.add_argument("--port", help="Which emulator, if several are running.")
    parsed = parser.parse_args(arguments)
    changes = Switches.parse(read_settings(parsed.changes)).model_dump(exclude_unset=True)
    found = list(filter(None, [emulator_at(parsed.port)])) if parsed.port else running_emulators()
    if not found:
        raise InputError("No such emulator is running", "Start one with `robolearn emulate DEVICE`")
    if len(found) > 1:
        ports = ", ".join(str(each.port) for each in found)
        raise InputError(f"{len(found)} emulators are running", f"Give --port one of {ports}")
    found[0].switch(**changes)
    print(*(f"{key} = {show(value) or 'none'}" for key, value in changes.items()), sep="\n")


def check_command(parser: Parser, arguments: list[str]) -> None:
    about = f"With no --robot, wait here for a client. Default: {DEFAULT_SERVER}."
    parser.add_argument("--listen", default=DEFAULT_SERVER, metavar="ENDPOINT", help=about)
    parser.add_argument("--insecure", action="store_true", help="Listen beyond loopback.")
    parser.add_argument("--move", action="store_true", help="Let hardware reset and move gently.")
    parser.add_json()
    parser.add_settings(DriverSettings)
    parsed = parser.parse_args(arguments)
    if values := parser.values(parsed):
        with redirect_stdout(sys.stderr):  # whatever the robot's code prints is not a finding
            findings = list(check_robot(DriverSettings.parse(values), parsed.move))
        _report(findings, parsed.json)
        return
    with closing(Router(Endpoint.parse(parsed.listen), insecure=parsed.insecure)) as router:
        log.info("start your client now, with the server %s", router.endpoint)
        _report(ClientCheck(router, parsed.move).findings(_SECONDS_TO_CONNECT), parsed.json)


def _report(findings: Iterable[Finding], as_json: bool, figures: Mapping[str, Any] = {}) -> None:
    """Print each finding as it comes, and fail if any is wrong."""
    found = []
    for finding in findings:
        found.append(finding)
        if not as_json:
            print(finding, flush=True)
    if as_json:
        print(json.dumps({**figures, "findings": [finding._asdict() for finding in found]}))
    for finding in found:
        if finding.level == "wrong":
            raise RobolearnError(finding.text, finding.remedy)
