"""What a tick of six servos costs the host, with the emulator in another process.

python benchmarks/bus.py [--seconds S]
"""

from __future__ import annotations

import argparse
import time
from contextlib import closing

import numpy as np
from bench import report, scratch, support

from robolearn.core.clock import Ticker
from robolearn.robot.driver import Driver
from robolearn.robot.drivers import dynamixel, so101
from robolearn.robot.drivers.servo_arm import ServoArm
from robolearn.robot.drivers.so101 import So101
from robolearn.robot.settings import DriverSettings

PERIOD = 0.04
CASES = [
    ("so101", {}),
    ("so101", {"corrupt": 0.01}),
    ("so101", {"latency": 0.016}),
    ("dynamixel", {}),
]


def measure(robot: Driver, seconds: float) -> dict[str, float]:
    """Ticks take turns: bare system calls, the bus, and the driver with its checks and limits."""
    arm, ticker = robot.hardware, Ticker(PERIOD, 1.0)
    assert isinstance(arm, ServoArm)
    still = np.zeros(robot.spec.action.shape, np.float32)
    robot.engage()
    goals = arm.bus.read(arm.goal_register)
    bus, port = arm.bus, arm.bus.line.port
    state = so101.STATE if isinstance(arm, So101) else dynamixel.STATE
    request = bus.sync_read(state, bytes(bus.names))
    command = bus.sync_write(arm.goal_register, dict(zip(bus.names, goals, strict=True)))

    def bare() -> None:
        port.discard()
        port.send(request)
        missing = len(goals) * (bus.overhead + state.size)
        while missing > 0:
            missing -= len(port.receive(1))
        port.send(command)

    parts = {
        "bare": bare,
        "bus": lambda: (arm._read_states(), arm.bus.send(arm.goal_register, goals)),
        "driver": lambda: (robot.read(), robot.apply(still)),
    }
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in parts}
    for _ in range(round(seconds / PERIOD / len(parts))):
        for name, work in parts.items():
            ticker.wait()
            worked, began = time.process_time(), time.monotonic()
            work()
            times[name].append((time.process_time() - worked, time.monotonic() - began))
    robot.stop()
    figures = {f"{name}_cpu_ms": np.mean(pairs, 0)[0] for name, pairs in times.items()}
    figures["round_trip_ms"], figures["p99_ms"] = np.percentile(times["bus"], [50, 99], 0)[:, 1]
    return {name: round(1000 * float(value), 3) for name, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    seconds = parser.parse_args().seconds
    for name, faults in CASES:
        with scratch() as (_, processes):
            flags = [f"--{key}={value}" for key, value in faults.items()]
            emulator = processes.start("emulate", name, *flags, "--servos", *range(1, 7))
            support.wait_for(lambda emulator=emulator: "also at" in emulator.output)
            settings = DriverSettings(robot=name, port=emulator.output.split()[0], baud=1_000_000)
            settings = settings.model_copy(update={"period": 3 * PERIOD})  # it has every third tick
            with closing(Driver.open(settings)) as robot:
                report(robot=name, **faults, **measure(robot, seconds))


if __name__ == "__main__":
    main()
