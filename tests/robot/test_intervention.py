"""A person's actions go before the policy's, through the guard, and are stored as theirs."""

import ctypes
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import robots
from rigs import Rig
from support import make_step, stored_steps, wait_for

from robolearn import Box, Limits, Spec
from robolearn.core.errors import InputError, RobolearnError
from robolearn.core.step import Source
from robolearn.robot import teleoperators
from robolearn.robot.driver import Driver
from robolearn.robot.intervention import Takeover
from robolearn.robot.settings import DriverSettings
from robolearn.robot.teleoperators import Gamepad, Stick

SPEC = Spec({"at": Box([-9] * 2, [9] * 2)}, Box([-2, -1], [4, 1]), 0.1)
STEP, STILL = make_step(SPEC), np.zeros(2)


def steps_10_to_19(observation, steps):
    return [-0.25] if 9 <= steps < 19 else None


def too_many(observation, steps):
    return [1, 2]


def test_exactly_the_steps_taken_over_are_flagged_and_hold_the_persons_actions(processes, tmp_path):
    flags = ("--robot", "robots:Counter", "--pace", "lockstep", "--steps", 25, "--warmup-steps", 15)
    processes.run("train", "run", *flags, "--teleop", "test_intervention:steps_10_to_19")
    steps = [step for step in stored_steps(tmp_path / "run") if step.index]
    assert [s.index for s in steps if s.source == Source.HUMAN] == list(range(10, 20))
    applied = {step.index: np.frombuffer(step.applied.data, "f4")[0] for step in steps}
    assert [index for index, action in applied.items() if action == -0.25] == list(range(10, 20))


def rig(policy=0.5, **settings):
    return closing(Rig(DriverSettings(robot="robots:Counter", **settings), policy))


def test_it_starts_on_the_next_tick_and_ends_in_silence():
    def policy(step):
        if (step.episode, step.index) == (1, 3):
            running.loop.command("steer", "-1")
        return 0.5

    with rig(policy, episode_steps=1000) as running:
        running.run(4 + round(2 * teleoperators.SILENCE / running.loop.period))
    sources = [step.source for step in running.steps[1:]]
    assert sources.index(Source.HUMAN) == 3 and sources[-1] is not Source.HUMAN
    assert running.steps[4].applied == -1


def test_it_passes_the_guard():
    def policy(step):
        running.loop.command("steer", "-1") if step.index >= 10 else None
        return 0.5

    with rig(policy, max_change=[0.125], max_speed=[0.75]) as running:
        running.run(24)
    applied = np.array([step.applied[0] for step in running.steps[1:25]])
    assert abs(np.diff(applied)).max() == 0.125 and applied.min() == -0.75


def test_steering_moves_no_robot_that_is_held():
    with closing(Rig(DriverSettings(robot="robots:Hardware"), 0.5)) as running:
        running.loop.command("steer", "1")
        assert running.held() == "not armed yet" and not running.steps


def test_a_steering_person_does_not_hide_a_dead_server():
    with closing(Rig(DriverSettings(robot="robots:Hardware", watchdog=0.1), 0.5)) as running:
        running.receive = lambda timeout: running.loop.command("steer", "1") and time.sleep(timeout)
        running.connect = time.sleep
        running.loop.command("arm")
        assert "does not answer" in running.until(lambda: running.loop.latch.held_by)


def test_axes_span_the_range_and_positions_move_from_where_they_are():
    by_speed = Stick(SPEC, Limits())
    by_speed.put([-0.5, 7])
    assert by_speed.action(STEP, STILL).tolist() == [-1, 1]
    by_position = Stick(SPEC, Limits("position", "at", max_speed=[1, 2]))
    by_position.put([1, -0.5])
    assert by_position.action(STEP, np.array([3, 0.5])) == pytest.approx([3.1, 0.4])
    by_position.put(None)
    assert by_position.action(STEP, STILL) is None


@pytest.mark.parametrize(
    ("settings", "command", "cause"),
    [
        ({"teleop": "gampad"}, None, "did you mean 'gamepad'"),
        ({"teleop": "leader"}, None, "only an so101"),
        ({"teleop": "gamepad", "gamepad_axes": [1, 2]}, None, "--gamepad-axes cannot be"),
        ({"teleop": "robots:Dot"}, None, "cannot be called so"),
        ({}, ("steer", "nan"), "axes cannot be"),
        ({}, ("steer", "1 1"), "axes cannot be"),
        ({}, ("steer", "left"), "axes cannot be"),
        ({}, ("takeover", ""), "no leader arm"),
    ],
)
def test_bad_input_is_refused(settings, command, cause):
    chosen = DriverSettings(robot="robots:Counter", **settings)
    with pytest.raises(InputError, match=cause):
        Takeover(Driver.open(chosen), chosen).command(*command)


def test_a_script_that_gives_no_action_is_named():
    chosen = DriverSettings(robot="robots:Counter", teleop="test_intervention:too_many")
    with pytest.raises(RobolearnError, match="--teleop function failed"):
        Takeover(Driver.open(chosen), chosen).action(make_step(robots.Counter.spec), STILL)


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
