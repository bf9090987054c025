import json
import re
from dataclasses import replace

import numpy as np
import pytest

import robolearn
from robolearn import Box, Discrete, Image, Spec
from robolearn.core.compatibility import check_experience, check_policy
from robolearn.core.errors import InputError

SPEC = Spec(
    {"wrist": Image(4, 6), "joints": Box([-1, -np.inf], [1, np.inf], "rad"), "tool": Discrete([3])},
    Box([-0.3], [0.3]),
    0.04,
)
GOOD = {"wrist": np.zeros((4, 6, 3), np.uint8), "joints": [0.5, 7.0], "tool": 2}


def test_the_public_surface():
    assert robolearn.__all__ == [
        *("Box", "Discrete", "Fault", "Image", "InputError", "Limits", "Reading"),
        *("RobolearnError", "Robot", "Spec", "evaluate", "train", "tune"),
    ]
    assert all(callable(getattr(robolearn, name)) for name in robolearn.__all__)


def test_a_spec_survives_strict_json():
    assert Spec.from_json(json.loads(json.dumps(SPEC.to_json(), allow_nan=False))) == SPEC


def test_conform_copies_and_converts():
    upside_down = np.arange(72, dtype=np.uint8).reshape(4, 6, 3)[::-1]
    seen = SPEC.conform(GOOD | {"wrist": upside_down})
    assert seen["wrist"].flags.c_contiguous and not np.shares_memory(seen["wrist"], upside_down)
    assert (seen["wrist"] == upside_down).all()
    assert (seen["joints"].dtype, seen["tool"].tolist()) == (np.float32, [2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"joints": [0.0, np.nan]}, "'joints' holds NaN"),
        ({"joints": [0.0, 1e39]}, "'joints' holds NaN or infinity"),
        ({"joints": [0.0]}, r"'joints' has the shape \(1,\), not \(2,\)"),
        ({"joints": ["a", "b"]}, "'joints' has the dtype"),
        ({"wrist": np.zeros((4, 6, 3))}, "'wrist' has the dtype float64, not uint8"),
        ({"tool": 3}, "'tool' is .3., outside"),
        ({"extra": 1}, "'extra'"),
    ],
)
def test_a_bad_observation_is_named(change, message):
    with pytest.raises(InputError, match=message):
        SPEC.conform(GOOD | change)


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"period": 0.05}, "period is 0.05, not 0.04"),
        ({"action": Box([-0.3], [0.5])}, "action.high is [0.5], not [0.3]"),
        ({"action": Box([-0.3], [0.3], "m")}, "action.units is 'm', not ''"),
        ({"action": Discrete([2])}, "action is Discrete, not Box"),
        (
            {"observations": {**SPEC.observations, "wrist": Image(4, 8)}},
            "observations.wrist.shape is (4, 8, 3), not (4, 6, 3)",
        ),
    ],
)
def test_a_difference_names_its_field(change, difference):
    with pytest.raises(InputError, match=re.escape(f"here, {difference}")):
        check_experience(replace(SPEC, **change), SPEC, "")


def test_only_a_simulator_may_run_a_policy_at_another_rate():
    check_policy(replace(SPEC, period=1.0, simulated=True), SPEC, "")
    with pytest.raises(InputError, match="period"):
        check_policy(replace(SPEC, period=1.0), SPEC, "")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": Box([-np.inf], [1])}, "unbounded"),
        ({"action": Box([np.finfo("f4").min], [np.finfo("f4").max])}, "unbounded"),
        ({"observations": {str(i): Image(4, 4) for i in range(9)}}, "9 cameras.*limit of 8"),
        ({"observations": {"big": Image(3000, 2000)}}, "16 MiB"),
        ({"observations": {"id": Discrete([10**9])}}, "limit of 65,536"),
        ({"observations": {}}, "empty"),
        ({"period": 0}, "period"),
        ({"period": np.nan}, "period"),
    ],
)
def test_limits_are_refused_by_name(change, message):
    with pytest.raises(InputError, match=message):
        replace(SPEC, **change)
