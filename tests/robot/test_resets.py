"""Resets keep the tip inside the workspace all the way, wherever their pose comes from."""

import numpy as np
import pytest
from support import ROOT

from robolearn.core.errors import Fault, InputError
from robolearn.core.settings import read_toml
from robolearn.robot.drivers.arm import Arm
from robolearn.robot.drivers.kinematics import SO101, UR5, Joint, Joints
from robolearn.robot.drivers.so101 import NAMES
from robolearn.robot.settings import DriverSettings
from robolearn.testing.devices.servos import Motor
from robolearn.testing.devices.so101 import HOME, PUSH_HOME

GOLDEN = ROOT / "tests/golden/calibration-1.json"
PUSH = read_toml(ROOT / "examples/push.toml")
REACH = read_toml(ROOT / "launch/ur5-reach.toml")["robot"]
ABOVE_HOME = [0.1, -0.2, 0.15, 0.35, 0.2, 0.3]
STRETCHED = [-8, 1, 83, -60, 0, 9]  # in PUSH's workspace, but the line from there to home is not
SLACK = 0.0015  # m


class ModelArm(Arm):
    """The real resets and guard, on joints that move in no time. `tips` is where it has been."""

    takes = ()

    def __init__(self, pose, **settings):
        super().__init__(DriverSettings.parse({"robot": "model", **settings}))
        self._pose = np.array(pose, float)
        joints = [Joint(*each, self.speed, 4 * self.speed) for each in self.ranges]
        self._describe(Joints(joints, self._pose, self.settings, self.units, self.chain))
        self.tips, self.told = [self.joints.tip(self._pose)], [np.zeros(6)]
        self.engage()

    pose = property(lambda self: self._pose)

    def _ticks(self, seconds):
        return (None for _ in range(round(seconds / self.period)) if self._may_move)

    def _sense(self):
        return self._pose, self.told[-1]

    def _drive(self, speeds):
        self._pose = self._pose + speeds * self.period
        self.told.append(speeds)
        self.tips.append(self.joints.tip(self._reached()))

    def _reached(self):
        return self._pose

    def _engage(self):
        pass

    _stop = _engage


class ModelSo101(ModelArm):
    """Its servos lag behind their goals, and so cut corners."""

    chain, units, speed = SO101, "deg", 60
    ranges = (
        *zip(NAMES, [-107, -97, -94, -92, -157, 0], [107, 97, 94, 92, 157, 100], strict=True),
    )

    def _engage(self):
        self._motors = [Motor(each, powered=True) for each in self._pose]

    def _reached(self):
        for motor, goal in zip(self._motors, self._pose, strict=True):
            motor.goal = goal
            motor.advance(self.period)
        return np.array([motor.position for motor in self._motors])


class ModelUr(ModelArm):
    chain, units, speed, default_control, acceleration = UR5, "rad", 0.3, "velocity", 1.4
    ranges = (
        *zip(REACH["joints"], REACH["min_position"], REACH["max_position"], strict=True),
        ("wrist_3", 3.0, 3.3),
    )


def retreat(tips, workspace):
    """Return the most that the tip has gone further out past any wall than it had been before."""
    low, high = np.reshape(workspace, (2, 3))
    beyond = np.maximum(np.hstack([low - tips, tips - high]), 0)
    return (beyond - np.minimum.accumulate(beyond)).max()


def line(arm, target):
    return np.array([arm.joints.tip(pose) for pose in np.linspace(arm.pose, target, 40)])


def draw_pose(model, rng):
    _, low, high = zip(*model.ranges, strict=True)
    return rng.uniform(low, high)


def draw_limits(model, rng):
    control = rng.choice(["velocity", "delta", "position"])
    period, speeds = rng.choice([0.04, 0.1]), model.speed * rng.uniform(1, 3, 6)
    change = speeds * rng.uniform(0.15, 0.6, 6) * (1 if control == "velocity" else period)
    limits = {"control": str(control), "period": period, "max_speed": speeds.tolist()}
    return limits | ({"max_change": change.tolist()} if rng.random() < 0.6 else {})


@pytest.mark.slow
@pytest.mark.parametrize("model", [ModelSo101, ModelUr])
@pytest.mark.parametrize("starts", ["inside", "outside"])
def test_any_move_keeps_to_any_workspace_or_does_not_begin(model, starts, cases=12):
    rng, detours, refusals = np.random.default_rng(0), 0, 0
    radians = np.pi / 180 if model.units == "deg" else 1
    for _ in range(cases):
        start, target, other = (draw_pose(model, rng) for _ in range(3))
        start, other = (target + 0.7 * (each - target) for each in (start, other))
        corners = [target, start if starts == "inside" else other]
        tips = np.array([model.chain.tip(radians * each) for each in corners])
        room = rng.choice([0.0001, 0.01, 0.05], (2, 3))
        workspace = [*(tips.min(0) - room[0]), *(tips.max(0) + room[1])]
        limits = draw_limits(model, rng)
        arm = model(start, workspace=workspace, home=target.tolist(), **limits)
        is_blocked = retreat(line(arm, target), workspace) > SLACK
        try:
            arm.move_to(target)
        except Fault:
            assert is_blocked and len(arm.told) == 1
            refusals += 1
            continue
        detours += is_blocked
        assert retreat(np.array(arm.tips), workspace) < SLACK
        assert arm.pose == pytest.approx(target, abs=0.31 * arm.joints.degree)
        assert (abs(np.array(arm.told)) <= np.multiply(limits["max_speed"], 1.001)).all()
        assert (abs(np.diff(arm.told, axis=0)) <= 1.001 * arm._change).all()
    assert detours >= cases / 4 and refusals <= cases / 6


@pytest.mark.parametrize(("model", "settings"), [(ModelSo101, PUSH), (ModelUr, REACH)])
def test_the_shipped_tasks_reset_from_wherever_a_policy_takes_them(model, settings, cases=5):
    keys = ("joints", "move_tip", "workspace", "home", "period")
    arm = model(settings["home"], **{key: settings[key] for key in keys if key in settings})
    rng, space = np.random.default_rng(0), arm.spec.action
    for number in range(cases):
        for _ in range(2):
            action = rng.uniform(space.low, space.high)
            for _ in range(40):
                arm.apply(action)
        arm.engage()
        arm.tips = arm.tips[-1:]
        arm.resets["random" if number % 2 else "home"](rng)
        assert retreat(np.array(arm.tips), settings["workspace"]) < SLACK
    assert arm.pose == pytest.approx(settings["home"], abs=0.31 * arm.joints.degree)


@pytest.mark.parametrize("workspace", [PUSH["workspace"], [0.1, -0.2, 0.02, 0.35, 0.2, 0.3]])
@pytest.mark.parametrize("wrist", [45, 75, 95])
def test_an_arm_that_lies_folded_past_its_limits_gets_home(workspace, wrist):
    settings = {"joints": PUSH["joints"], "workspace": workspace, "home": PUSH["home"]}
    arm = ModelSo101([3, -100, 97, wrist, -20, 1], **settings)
    arm.move_to(PUSH["home"])
    assert arm.pose == pytest.approx(PUSH["home"], abs=0.3)
    assert retreat(np.array(arm.tips), workspace) < SLACK


def test_a_detour_leaves_alone_the_joints_that_the_policy_does_not_move():
    """Turning the base alone would carry the tip through the wall in front."""
    start, target = ([pan, *HOME[1:]] for pan in (-60, 60))
    settings = {"workspace": [0, -0.3, 0.05, 0.16, 0.3, 0.3], "home": target}
    arm = ModelSo101(start, joints="shoulder_pan", **settings)
    with pytest.raises(Fault, match=r"no way .* inside the workspace"):
        arm.move_to(target)
    assert len(arm.told) == 1
    arm = ModelSo101(start, **settings)
    arm.move_to(target)
    assert retreat(np.array(arm.tips), settings["workspace"]) < SLACK
    assert not np.array(arm.told)[:, 4:].any()


def test_a_policy_cannot_trade_one_wall_for_another():
    """The tip is far short of the box and just under it. Lower is nearer, and into the table."""
    box = [0.3, -0.1, 0.04, 0.4, 0.1, 0.2]
    arm = ModelSo101(PUSH_HOME, workspace=box, reset="none")
    for _ in range(20):
        arm.apply(np.array([0, 2.0, -0.8, -2.0, 0, 0]))
    assert retreat(np.array(arm.tips), box) < SLACK


def test_a_reset_goes_on_for_as_long_as_it_gets_nearer():
    """A UR's pendant has a slider that slows every move."""
    arm, target = ModelUr(REACH["home"]), np.add(REACH["home"], [0.5, 0, 0, 0, 0, 0])
    drive, slider = arm._drive, 0.2
    arm._drive = lambda speeds: drive(slider * speeds)
    arm.move_to(target)
    assert arm.pose == pytest.approx(target, abs=0.006)
    slider = 0
    with pytest.raises(Fault, match="base does not reach"):
        arm.move_to(REACH["home"])


def test_a_halt_ends_a_reset_before_its_next_move():
    arm = ModelSo101(STRETCHED, workspace=PUSH["workspace"], home=PUSH["home"])
    arm.halted = lambda: len(arm.told) > 3
    arm.move_to(PUSH["home"])
    assert len(arm.told) == 4


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"home": list(HOME)}, "At --home the tip is outside"),
        ({"calibration": str(GOLDEN)}, "calibration's home the tip is outside.*--keep-ranges"),
        ({}, "the arm was found.* the tip is outside.*--home"),
        ({"reset": ["random", "wait"]}, "the tip is outside"),
    ],
)
def test_a_home_outside_the_workspace_is_refused(emulate, open_robot, source, message):
    with pytest.raises(InputError, match=message):
        open_robot(emulate("so101"), workspace=ABOVE_HOME, **source)


def test_a_home_that_no_reset_goes_to_may_be_anywhere(emulate, open_robot):
    robot = open_robot(emulate("so101"), workspace=ABOVE_HOME, reset="wait")
    assert robot.read().observation["tip"][2] < ABOVE_HOME[2]


@pytest.mark.slow
def test_the_emulated_arm_goes_home_without_touching_the_table(emulate, open_robot):
    emulator, tips = emulate("so101"), []
    motors, advance = emulator.device.motors, emulator.device.advance
    for motor, angle in zip(motors, STRETCHED, strict=True):
        motor.position = angle
    robot = open_robot(emulator, workspace=PUSH["workspace"], home=PUSH["home"], max_speed=120)
    assert retreat(line(robot.hardware, PUSH["home"]), PUSH["workspace"]) > 0.005

    def watched(seconds):
        tips.append(SO101.tip(np.radians([motor.position for motor in motors])))
        return advance(seconds)

    emulator.device.advance = watched
    robot.engage()
    assert robot.reset(0).observation["joints"] == pytest.approx(PUSH["home"], abs=0.5)
    assert retreat(np.array(tips), PUSH["workspace"]) < 0.002


@pytest.mark.slow
def test_with_no_way_home_every_arm_ends_in_a_stop_and_no_move(emulate, harness):
    emulator = emulate("so101")
    emulator.device.motors[0].position = -60
    box = [0, -0.3, 0.05, 0.16, 0.3, 0.3]
    running = harness(emulator, 1.0, joints="shoulder_pan", workspace=box, home=[60, *HOME[1:]])
    for _ in range(2):
        running.loop.command("arm")
        assert "finds no way" in running.held() and not running.steps
    assert emulator.device.motors[0].position == pytest.approx(-60, abs=0.2)
