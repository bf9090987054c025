"""Interventions override the policy, pass through the guard, and are marked as a person's."""

import ctypes
import math
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import robots
from harness import FakeClockHarness, during
from support import make_step, stored_steps, wait_for

from robolearn import Box, Limits, Spec
from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.step import Source
from robolearn.robot import teleoperators
from robolearn.robot.driver import Driver
from robolearn.robot.settings import DriverSettings
from robolearn.robot.teleoperators import Gamepad, Joystick, Teleoperation

SPEC = Spec({"at": Box([-9] * 2, [9] * 2)}, Box([-2, -1], [4, 1]), 0.1)
STEP, STILL = make_step(SPEC), np.zeros(2)


def steps_10_to_19(observation, steps):
    return [-0.25] if 9 <= steps < 19 else None


def too_many(observation, steps):
    return [1, 2]


@pytest.mark.slow
def test_a_run_stores_exactly_the_interventions_with_the_persons_actions(train_here, tmp_path):
    flags = ("--robot", "robots:Counter", "--pace", "lockstep", "--steps", 25, "--warmup-steps", 15)
    train_here("run", *flags, "--teleop", f"{__name__}:steps_10_to_19")
    steps = [step for step in stored_steps(tmp_path / "run") if step.index]
    assert [s.index for s in steps if s.source == Source.HUMAN] == list(range(10, 20))
    applied = {step.index: np.frombuffer(step.applied.data, "f4")[0] for step in steps}
    assert [index for index, action in applied.items() if action == -0.25] == list(range(10, 20))


def test_a_script_intervenes_while_it_gives_an_action_and_the_keyboard_overrides_it():
    harness = FakeClockHarness(teleop=f"{__name__}:steps_10_to_19")
    during(
        harness,
        "read",
        lambda: harness.loop.command("steer", "1"),
        lambda: harness.robot.count == 12,
    )
    during(
        harness,
        "read",
        lambda: harness.loop.command("steer", ""),
        lambda: harness.robot.count == 14,
    )
    actions = [step.applied[0] for step in harness.run(steps=20)]
    assert actions == [0.5] * 9 + [-0.25] * 3 + [1] * 2 + [-0.25] * 5 + [0.5]


def test_an_intervention_starts_on_the_next_tick_and_ends_without_input(monkeypatch):
    harness = FakeClockHarness()
    monkeypatch.setattr(teleoperators, "time", harness.clock)
    during(
        harness,
        "read",
        lambda: harness.loop.command("steer", "-1"),
        lambda: harness.robot.count == 3,
    )
    ticks = math.ceil(teleoperators.INPUT_TIMEOUT / harness.loop.period)
    chosen = [(step.source, step.applied[0]) for step in harness.run(steps=3 + ticks + 1)]
    policy, human = [(Source.POLICY, 0.5)], [(Source.HUMAN, -1)]
    assert chosen == policy * 3 + human * ticks + policy


def test_an_intervention_passes_through_the_guard():
    def delay(step):
        if step.index >= 10:
            harness.loop.command("steer", "-1")
        return 0.001

    harness = FakeClockHarness(delay=delay, max_change=[0.125], max_speed=[0.75])
    applied = np.array([step.applied[0] for step in harness.run(steps=24)])
    assert abs(np.diff(applied)).max() == 0.125 and applied.min() == -0.75


def test_an_intervention_moves_no_robot_that_is_held():
    harness = FakeClockHarness(robots.Hardware())
    harness.loop.command("steer", "1")
    harness.on_idle = lambda: harness.clock.now > 1 and harness.shutdown.request()
    assert not harness.run() and not harness.applied and set(harness.idled) == {"not armed yet"}


def test_an_intervention_does_not_hide_a_dead_server():
    def never(step):
        harness.loop.command("steer", "1")

    harness = FakeClockHarness(robots.Hardware(), delay=never, watchdog=0.1)
    harness.loop.command("arm")
    assert {step.source for step in harness.run(seconds=1)} == {Source.HUMAN}
    assert harness.loop.state == "stopped: the policy server does not answer"


def test_axes_span_the_range_and_positions_move_from_where_they_are():
    by_speed = Joystick(SPEC, Limits())
    by_speed.set_axes([-0.5, 7])
    assert by_speed.action(STEP, STILL).tolist() == [-1, 1]
    by_position = Joystick(SPEC, Limits("position", "at", max_speed=[1, 2]))
    by_position.set_axes([1, -0.5])
    assert by_position.action(STEP, np.array([3, 0.5])) == pytest.approx([3.1, 0.4])
    by_position.set_axes(None)
    assert by_position.action(STEP, STILL) is None


@pytest.mark.parametrize(
    ("settings", "command", "cause"),
    [
        ({"teleop": "gampad"}, None, "did you mean 'gamepad'"),
        ({"teleop": "leader"}, None, "only an so101"),
        ({"teleop": "gamepad", "gamepad_axes": [1, 2]}, None, "--gamepad-axes cannot be"),
        ({"teleop": "robots:Dot"}, None, "has the wrong signature"),
        ({}, ("steer", "nan"), "axes cannot be"),
        ({}, ("steer", "1 1"), "axes cannot be"),
        ({}, ("steer", "left"), "axes cannot be"),
        ({}, ("takeover", ""), "no leader arm"),
    ],
)
def test_bad_input_is_refused(settings, command, cause):
    chosen = DriverSettings(robot="robots:Counter", **settings)
    with pytest.raises(InputError, match=cause):
        Teleoperation(Driver.open(chosen), chosen).command(*command)


def test_a_script_that_gives_no_action_is_named():
    chosen = DriverSettings(robot="robots:Counter", teleop=f"{__name__}:too_many")
    with pytest.raises(RobolearnError, match="--teleop function failed"):
        Teleoperation(Driver.open(chosen), chosen).action(make_step(robots.Counter.spec), STILL)


class VirtualPad:
    """SDL's own virtual gamepad, in the copy of SDL that pygame has loaded."""

    def __init__(self):
        import pygame

        self.pygame = pygame
        pygame.display.init()
        pygame.joystick.init()
        maps = Path("/proc/self/maps").read_text().split()
        self.sdl = ctypes.CDLL(next(path for path in maps if "/libSDL2-2" in path))
        self.sdl.SDL_JoystickOpen.restype = ctypes.c_void_p
        self.index = self.sdl.SDL_JoystickAttachVirtual(1, 6, 15, 0)
        self.stick = ctypes.c_void_p(self.sdl.SDL_JoystickOpen(self.index))

    def press(self, name, is_down=True):
        button = getattr(self.pygame, f"CONTROLLER_BUTTON_{name}")
        self.sdl.SDL_JoystickSetVirtualButton(self.stick, button, is_down)

    def lean(self, axis, share):
        self.sdl.SDL_JoystickSetVirtualAxis(self.stick, axis, ctypes.c_int16(round(32767 * share)))

    def unplug(self):
        self.sdl.SDL_JoystickDetachVirtual(self.index)


def test_a_gamepad_steers_while_its_button_is_held_and_it_is_plugged_in(monkeypatch):
    monkeypatch.setenv("SDL_JOYSTICK_ALLOW_BACKGROUND_EVENTS", "1")
    pad, verbs, spec = VirtualPad(), [], replace(SPEC, action=Box([-1, -1], [1, 1]))
    with closing(Gamepad(spec, Limits(), None, verbs.append)) as gamepad:
        pad.lean(1, -1)  # forwards
        pad.lean(0, 0.05)  # within the dead zone
        wait_for(lambda: pad.press("A", int(time.monotonic() * 10) % 2) or verbs)
        assert verbs[0] == "success" and gamepad.action(STEP, STILL) is None
        pad.press("RIGHTSHOULDER")
        wait_for(lambda: gamepad.action(STEP, STILL) is not None)
        assert gamepad.action(STEP, STILL).tolist() == [1, 0]
        pad.unplug()
        wait_for(lambda: gamepad.action(STEP, STILL) is None)
