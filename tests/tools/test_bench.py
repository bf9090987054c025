"""The benchmarks run and count correctly. The speeds that they measure are not tested."""

import json

import pytest
from PIL import Image

TINY = ("--width", 8, "--channels", 2, "--batch-size", 4)


def figures(processes, *arguments):
    return json.loads(processes.run("bench", *arguments, "--json").splitlines()[-1])


@pytest.mark.slow
def test_update_counts_the_work_of_full_frames(processes):
    flags = ("--encoder", "keypoints", "--seconds", 0.2, "--device", "cpu", "--threads", 1)
    found = figures(processes, "update", *TINY, *flags)
    assert found["updates_per_second"] > 0 and found["precision"] in ("float32", "bfloat16")
    first_layer = 2 * 4 * (44 * 78) * (9 * 9 * 2) / 1e9  # runs forward twice, and backward once
    assert 3 * first_layer < found["gigaflop_per_update"] < 3.6 * first_layer  # the rest is small


@pytest.mark.slow
def test_latency_gives_each_stage_beside_the_echo(processes):
    found = figures(processes, "latency", *TINY, "--seconds", 1)
    assert found["steps"] == 25 and found["updates_per_second"] > 0
    for stage in ("send", "decode", "prepare", "network", "transport_and_reply"):
        assert 0 < found[f"{stage}_ms"]["median"] < found["total_ms"]["median"]
    ratio = found["total_ms"]["median"] / found["echo_ms"]["median"]
    assert found["times_the_echo"]["median"] == pytest.approx(ratio, rel=0.02)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "update|latency|skill"),
        (("updates",), "invalid choice"),
        (("update", "--preset", "papr"), "did you mean 'paper'"),
        (("skill", "--picture", "nowhere/a.png"), "Cannot write"),
        pytest.param(("skill", "--robot", "sim-raech"), "mean 'sim-reach'", marks=pytest.mark.slow),
    ],
)
def test_bad_input_is_named(cli, arguments, message):
    code, _, error = cli("bench", *arguments)
    assert code == 2 and message in error


@pytest.mark.slow
@pytest.mark.parametrize(("goal", "seconds", "steps"), [(25, 60, 250), (26, 1, None)])
def test_skill_is_ten_episodes_at_the_goal(cli, tmp_path, goal, seconds, steps):
    flags = ("--robot", "robots:Counter", "--period", 0.01, "--seconds", seconds, "--goal", goal)
    picture = tmp_path / "a.png"
    found = json.loads(
        cli("bench", "skill", *flags, "--seeds", 3, "--picture", picture, "--json")[1]
    )
    assert found["seed 3"]["steps_to_skill"] == steps
    assert found["median_seconds_to_skill"] == found["seed 3"]["seconds_to_skill"]
    assert Image.open(picture).size == (800, 450)
