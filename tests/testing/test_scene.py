import numpy as np
import pytest

from robolearn.core.errors import InputError
from robolearn.robot.drivers.kinematics import SO101
from robolearn.testing import scene
from robolearn.testing.devices.so101 import So101
from robolearn.testing.emulator import EmulatorSettings
from robolearn.testing.scene import World, build_model


def test_the_arm_has_the_drivers_geometry():
    mujoco = scene.load_mujoco()
    data = mujoco.MjData(model := build_model(None))
    for pose in np.random.default_rng(0).uniform(-1.5, 1.5, (5, 6)):
        data.qpos[:6] = pose
        mujoco.mj_kinematics(model, data)
        assert data.site("tip").xpos == pytest.approx(SO101.tip(pose), abs=1e-4)


def test_the_arm_pushes_the_cube_which_moves_elsewhere_once_the_arm_is_home():
    motors = So101(settings := EmulatorSettings(seed=0)).motors
    world, home = World(motors, settings), [motor.position for motor in motors]
    cube = world.data.joint("cube").qpos

    def go(*pose):
        for motor, goal in zip(motors, pose, strict=True):
            motor.powered, motor.goal, motor.max_speed = True, goal, 60
        for _ in range(200):
            world.advance(motors, 0.01)

    go(-20, 12, 10, 68, 0, 0)
    cube[:2] = SO101.tip(np.radians([0, 12, 10, 68, 0]))[:2]
    go(20, 12, 10, 68, 0, 0)
    pushed = cube[:3].copy()
    assert pushed[1] < -0.03 and pushed[2] < 0.02
    go(*home)
    assert np.linalg.norm(cube[:3] - pushed) > 0.01


def test_the_clutter_changes_with_the_cube_and_leaves_it_clear():
    motors = So101(settings := EmulatorSettings(seed=0, clutter=True)).motors
    world, arrangements = World(motors, settings), set()
    for _ in range(20):
        world._place_cube()
        things = world.model.body_pos[world.model.body_mocapid >= 0]
        assert np.linalg.norm(things - world.data.joint("cube").qpos[:3], axis=1).min() > 0.05
        arrangements |= {things.tobytes(), world.model.light("lamp").diffuse.tobytes()}
    assert len(arrangements) == 40


def test_what_is_missing_is_named(monkeypatch, tmp_path):
    (tmp_path / "box.xml").write_text("<mujoco/>")
    for name in ("box.xml", "gone.xml"):
        with pytest.raises(InputError, match="not a model of the arm"):
            build_model(str(tmp_path / name))
    monkeypatch.setattr(scene, "find_library", lambda name: None)
    with pytest.raises(InputError, match="apt install libosmesa6"):
        scene._working_backend()
