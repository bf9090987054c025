from __future__ import annotations

import logging
from contextlib import closing

from robolearn.cli.flags import Parser, show
from robolearn.core.errors import InputError
from robolearn.core.process import Shutdown, settle
from robolearn.core.settings import plain_key, read_assignments
from robolearn.testing.emulator import DEVICES, Emulator, emulator_at, running_emulators
from robolearn.testing.settings import EmulatorSettings, Switches

log = logging.getLogger(__name__)


def main(parser: Parser, arguments: list[str]) -> None:
    if arguments[:1] == ["set"]:
        return _set(Parser("emulate set", "Switch the faults of a running emulator"), arguments[1:])
    about = "The device. Or `set KEY=VALUE`, to switch the faults of one that is running."
    parser.add_argument(
        "device", type=str.lower, choices=DEVICES, metavar="|".join(DEVICES), help=about
    )
    parser.add_settings(EmulatorSettings)
    parsed = parser.parse_args(arguments)
    settings, shutdown = EmulatorSettings.parse(parser.values(parsed)), Shutdown().on_signals()
    with closing(Emulator(parsed.device, settings, shutdown)) as emulator:
        print(emulator.cable.path, flush=True)
        log.info("also at %s, where `robolearn init` finds it", emulator.port)
        if camera := emulator.camera:
            log.info("its camera is %s; watch at %s", camera, camera.replace("wrist", "side"))
        settle()
        return emulator.run()


def _set(parser: Parser, arguments: list[str]) -> None:
    about = (
        f"Such as stalled=3, stalled=[] or frozen=true. Keys: {', '.join(Switches.model_fields)}."
    )
    parser.add_argument("changes", nargs="+", metavar="KEY=VALUE", help=about)
    parser.add_argument("--port", help="Which emulator, if several are running.")
    parsed = parser.parse_args(arguments)
    changes = {plain_key(key): value for key, value in read_assignments(parsed.changes).items()}
    changes = Switches.parse(changes).model_dump(exclude_unset=True)
    found = list(filter(None, [emulator_at(parsed.port)])) if parsed.port else running_emulators()
    if not found:
        raise InputError("No such emulator is running", "Start one with `robolearn emulate DEVICE`")
    if len(found) > 1:
        ports = ", ".join(str(each.port) for each in found)
        raise InputError(f"{len(found)} emulators are running", f"Give --port one of {ports}")
    found[0].switch(**changes)
    print(*(f"{key} = {show(value) or 'none'}" for key, value in changes.items()), sep="\n")
