"""What a real driver and camera write into a spec tells harmless changes from the others."""

from contextlib import closing

import numpy as np
import pytest
from test_calibration import FILE, GOLDEN, ends, install

from robolearn.core.compatibility import check_experience
from robolearn.core.errors import InputError
from robolearn.robot.driver import Driver
from robolearn.robot.drivers.calibration import read_calibration
from robolearn.robot.settings import DriverSettings


def test_an_so101_may_be_recalibrated_slowed_and_resized_but_not_moved_or_cropped(
    emulate, video, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    emulator, golden = emulate("so101"), read_calibration(GOLDEN)
    usual = {"calibration": str(FILE), "camera": video(np.zeros((48, 64, 3), np.uint8))}

    def spec(changes={}, **settings):  # noqa: B006
        install(emulator, **changes)
        values = emulator.settings | usual | {"colour": [200, 40, 40]} | settings
        with closing(Driver.open(DriverSettings.parse(values))) as robot:
            return robot.spec

    trained = spec()
    shifted = {name: ends(each.range_min + 2, each.range_max + 2) for name, each in golden.items()}
    for harmless in (spec(shifted), spec(max_speed=20, camera_size=[20, 20])):
        assert harmless != trained
        check_experience(harmless, trained, "")
    moved = {"shoulder_lift": {"homing_offset": golden["shoulder_lift"].homing_offset + 300}}
    for changed, cause in [
        (spec(camera_crop={"camera": [8, 6, 48, 36]}), "camera 'camera' shows"),
        (spec(control="position"), "actions are positions, not moves"),
        (spec(moved), "moved shoulder_lift by 26°"),
    ]:
        with pytest.raises(InputError, match=cause):
            check_experience(changed, trained, "")
