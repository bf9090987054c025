"""Datasets in and out, and `data check`.

tests/golden/lerobot-3 was written by LeRobot 0.4.4, from tests/lerobot_side.py.
"""

import io
import json
import os
import shutil
import subprocess
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import gymnasium as gym
import lerobot_side
import minari
import numpy as np
import PIL.Image
import pytest
from mcap.reader import make_reader
from mcap_protobuf.decoder import DecoderFactory
from minari.data_collector import EpisodeBuffer
from support import make_step, status
from test_teaching import stored

from robolearn import Box, Discrete, Image, Spec
from robolearn.core.step import Source, Step
from robolearn.data.episodes import read_episodes, stored_spec
from robolearn.data.run import Run

GOLDEN = Path(__file__).parent / "golden"
LEROBOT, JOINTS = GOLDEN / "lerobot-3", lerobot_side.JOINTS
SEEN = {
    "eye": Image(18, 24),
    "odd": Image(9, 11, 1),
    "q": Box([-99] * 2, [99] * 2),
    "gear": Discrete([9]),
}
SPEC = Spec(SEEN, Box([-1, 0], [1, 9], "rad/s", ["pan", "grip"]), 0.04)
ARM = Box([-100] * 6, [100] * 6, "deg", JOINTS)
LIKE_LEROBOT = Spec({"joints": ARM, "wrist": Image(24, 32), "top": Image(12, 16)}, ARM, 1 / 30)


def episode(number, length, **last):
    steps = []
    for index in range(length + 1):
        seen = make_step(SPEC, fill=20 * index + number).observation
        seen |= {"q": np.float32([number, -index]), "gear": np.array([index])}
        applied = np.float32([index / 10, number]) if index else None
        source = Source.HUMAN if index == 2 else Source.POLICY
        steps.append(Step(number, index, seen, applied, source, index / 2))
    return [*steps[:-1], replace(steps[-1], **last)]


EPISODES = [
    episode(1, 5, terminated=True, success=True),
    episode(2, 4, truncated=True, success=False),
]


@pytest.fixture
def run(tmp_path):
    return stored(tmp_path / "my run", *EPISODES, spec=SPEC)


def outcome(step):
    applied = None if step.applied is None else step.applied.tolist()
    return step.index, applied, step.source, step.reward, step.terminated, step.success


def assert_sees_the_same(found, expected, tolerance):
    for mine, theirs in zip(found, expected, strict=True):
        for name, values in theirs.observation.items():
            assert mine.observation[name].dtype == values.dtype
            slack = tolerance * (name in SPEC.cameras)
            assert abs(mine.observation[name].astype(float) - values).max() <= slack


def round_trip(cli, run, kind):
    there, back = run.path.parent / "out-v0", Run(run.path.parent / "back")
    assert cli("data", "export", run, there, "--format", kind)[0] == 0
    assert cli("data", "import", there, back)[0] == 0
    assert stored_spec(back) == SPEC and status(back.path)["episodes"] == 2
    return there, list(read_episodes(back))


def test_minari_keeps_everything_and_its_own_reader_agrees(cli, run, monkeypatch):
    there, back = round_trip(cli, run, "minari")
    for found, expected in zip(back, EPISODES, strict=True):
        assert list(map(outcome, found)) == list(map(outcome, expected))
        assert_sees_the_same(found, expected, 0)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(there.parent))
    theirs = minari.load_dataset("out-v0")
    assert (theirs.total_episodes, theirs.total_steps) == (2, 9)
    assert theirs[0].terminations.tolist() == [False] * 4 + [True] and theirs[1].truncations[-1]
    assert theirs[1].observations["q"].tolist() == [[2, -n] for n in range(5)]
    assert theirs.observation_space.contains({k: v[0] for k, v in theirs[0].observations.items()})


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_minari_wrote_becomes_demonstrations(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gym.make("Pendulum-v1")
    first, actions = env.reset(seed=0)[0], [np.float32([n / 10]) for n in range(6)]
    seen, rewards, *_ = zip(*map(env.step, actions), strict=True)
    ends = {"terminations": [False] * 6, "truncations": [False] * 5 + [True]}
    buffer = EpisodeBuffer(
        observations=[first, *seen], actions=actions, rewards=list(rewards), **ends
    )
    minari.create_dataset_from_buffers("swing-v0", [buffer], env)
    source = tmp_path / "swing-v0"
    assert "which robot" in cli("data", "import", source, tmp_path / "run")[2]
    assert (
        cli("data", "import", source / "data", tmp_path / "run", "--robot", "gym:Pendulum-v1")[0]
        == 0
    )
    [steps] = read_episodes(Run(tmp_path / "run"))
    assert [step.reward for step in steps[1:]] == list(rewards) and steps[-1].truncated
    assert next(iter(steps[-1].observation.values())).tolist() == seen[-1].tolist()
    assert {step.source for step in steps[1:]} == {Source.HUMAN}


def test_lerobot_keeps_all_but_the_last_reading(cli, run):
    _, (ended, cut) = round_trip(cli, run, "lerobot")
    assert list(map(outcome, ended)) == list(map(outcome, EPISODES[0]))
    assert list(map(outcome, cut)) == list(map(outcome, EPISODES[1][:-1])) and cut[-1].truncated
    assert_sees_the_same(ended[:-1] + cut, EPISODES[0][:-1] + EPISODES[1][:-1], 3)


@pytest.mark.skipif("LEROBOT_PYTHON" not in os.environ, reason="needs LeRobot: run `make lerobot`")
def test_lerobot_itself_reads_ours_and_we_read_what_it_writes(cli, run, tmp_path):
    def lerobot(verb, folder):
        command = [os.environ["LEROBOT_PYTHON"], lerobot_side.__file__, verb, folder]
        return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout

    cli("data", "export", run, tmp_path / "ours", "--format", "lerobot", "--task", "Wave")
    found = json.loads(lerobot("read", tmp_path / "ours"))
    assert (found["fps"], found["episodes"]) == (25, 2)
    assert found["means"]["next.reward"] == pytest.approx([12.5 / 9])
    pairs = [pair for steps in EPISODES for pair in pairwise(steps)]
    for frame, (before, after) in zip(found["frames"], pairs, strict=True):
        assert frame["task"] == "Wave" and frame["action"] == after.applied.tolist()
        assert (frame["next.reward"], frame["next.done"]) == (after.reward, after.terminated)
        assert frame["observation.state"] == [before.index, *before.observation["q"]]
        for name in SPEC.cameras:
            expected = [before.observation[name].mean()] * 3
            assert frame[f"observation.images.{name}"] == pytest.approx(expected, abs=3)
    lerobot("write", tmp_path / "theirs")
    assert_is_the_recording(
        imported(cli, tmp_path, LIKE_LEROBOT, "--assume-success", source=tmp_path / "theirs")
    )


def imported(cli, tmp_path, spec, *flags, source=LEROBOT):
    """Return the episodes, or else the refusal."""
    like = stored(tmp_path / "like", [make_step(spec)], spec=spec)
    code, _, error = cli("data", "import", source, tmp_path / "new", "--like", like, *flags)
    assert code in (0, 2) and (tmp_path / "new").exists() == (code == 0)
    assert not list(tmp_path.glob(".*"))
    return error if code else list(read_episodes(Run(tmp_path / "new")))


def assert_is_the_recording(episodes):
    assert [len(steps) - 1 for steps in episodes] == list(lerobot_side.LENGTHS)
    for number, steps in enumerate(episodes):
        assert [step.reward for step in steps[1:]] == [0] * (len(steps) - 2) + [1]
        assert steps[-1].terminated and steps[-1].success
        for index, step in enumerate(steps[:-1]):
            assert (step.observation["joints"] == lerobot_side.pose(number, index)).all()
            assert (steps[index + 1].applied == lerobot_side.pose(number, index + 1)).all()
            for camera in ("wrist", "top"):
                expected = lerobot_side.colour(number, index)
                assert step.observation[camera].mean((0, 1)) == pytest.approx(expected, abs=5)


def test_what_lerobot_wrote_is_read_frame_for_frame(cli, tmp_path):
    assert_is_the_recording(imported(cli, tmp_path, LIKE_LEROBOT, "--assume-success"))


def like(**changes):
    seen = {name: changes.pop(name) for name in ("joints", "side") if name in changes}
    return replace(LIKE_LEROBOT, observations={**LIKE_LEROBOT.observations, **seen}, **changes)


RADIANS = Box([-2] * 6, [2] * 6, "rad", JOINTS)
SUCCEEDS = ["--assume-success"]


@pytest.mark.parametrize(
    ("spec", "given", "field", "remedy", "check"),
    [
        (like(), [], "'next.reward'", SUCCEEDS, lambda steps: steps[-1].reward == 1),
        (
            like(joints=RADIANS),
            SUCCEEDS,
            "'observation.state' has shoulder_pan from 0 to 18",
            ["--scale", "joints=0.01745"],
            lambda steps: steps[0].observation["joints"][3] == pytest.approx(1.047),
        ),
        (
            like(action=replace(ARM, names=JOINTS[::-1])),
            SUCCEEDS,
            "'action' holds shoulder_pan, shoulder_lift",
            ["--reorder"],
            lambda steps: steps[1].applied.tolist() == [20, 0, 60, 10, -29.5, 1],
        ),
        (
            like(period=0.1),
            SUCCEEDS,
            "fps is 30, and the robot takes 10",
            ["--resample", "--resample-actions", "last"],
            lambda steps: [step.applied[0] for step in steps[1:]] == [3, 6, 9, 12],
        ),
        (
            replace(LIKE_LEROBOT, observations={"joints": ARM, "side": Image(6, 8, 1)}),
            SUCCEEDS,
            "no field 'observation.side'",
            ["--field", "side=observation.images.top"],
            lambda steps: steps[0].observation["side"].shape == (6, 8, 1),
        ),
    ],
    ids=["reward", "units", "order", "rate", "name"],
)
def test_a_mismatch_names_its_field_and_the_option_that_maps_it(
    cli, tmp_path, spec, given, field, remedy, check
):
    refusal = imported(cli, tmp_path, spec, *given)
    assert field in refusal and remedy[0] in refusal.partition("fix:")[2]
    assert check(imported(cli, tmp_path, spec, *given, *remedy)[0])


def test_one_field_does_not_pass_for_two_cameras(cli, tmp_path):
    flags = (*SUCCEEDS, "--field", "side=observation.images.top")
    assert "would both be" in imported(cli, tmp_path, like(side=Image(6, 8)), *flags)


def test_radians_do_not_pass_for_small_degrees(cli, tmp_path):
    wide = Box([-99] * 2, [99] * 2, "deg")
    ours = stored(tmp_path / "ours", *EPISODES, spec=SPEC)
    cli("data", "export", ours, tmp_path / "out", "--format", "minari")
    spec = replace(SPEC, observations=SEEN | {"q": wide})
    assert "--scale q=57.2958" in imported(cli, tmp_path, spec, source=tmp_path / "out")


@pytest.mark.parametrize(
    "damaged", ["meta/info.json", "data/*/*", "videos/*/*/*", "meta/episodes/*/*"]
)
def test_a_damaged_dataset_is_refused_and_leaves_nothing(cli, tmp_path, damaged):
    [file] = shutil.copytree(LEROBOT, tmp_path / "copy").glob(damaged)
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert "damaged or incomplete" in imported(
        cli, tmp_path, LIKE_LEROBOT, *SUCCEEDS, source=tmp_path / "copy"
    )


@pytest.mark.parametrize("name", ["exported-1/lerobot", "exported-1/minari-v0"])
def test_a_stored_export_comes_back(cli, tmp_path, name):
    assert cli("data", "import", GOLDEN / name, tmp_path / "back")[0] == 0
    assert stored_spec(Run(tmp_path / "back")) == SPEC
    [steps] = read_episodes(Run(tmp_path / "back"))
    assert list(map(outcome, steps)) == list(map(outcome, EPISODES[0]))


def test_nothing_is_overwritten(cli, run):
    assert "exists already" in cli("data", "import", LEROBOT, run)[2]
    assert "exists already" in cli("data", "export", run, run, "--format", "minari")[2]
    assert "neither a LeRobot nor" in cli("data", "import", run, run.path / "new")[2]
    assert len(list(read_episodes(run))) == 2


def test_mcap_has_foxgloves_images_and_every_step(cli, run, tmp_path):
    assert cli("data", "export", run, tmp_path / "run.MCAP")[0] == 0
    with (tmp_path / "run.MCAP").open("rb") as file:
        reader = make_reader(file, validate_crcs=True, decoder_factories=[DecoderFactory()])
        frames = list(reader.iter_decoded_messages(["/camera/eye"]))
        steps = [json.loads(message.data) for *_, message in reader.iter_messages(["/step"])]
    expected = [step for each in EPISODES for step in each]
    assert {frame.schema.name for frame in frames} == {"foxglove.CompressedImage"}
    assert set(np.diff([frame.message.log_time for frame in frames])) == {40_000_000}
    for frame, found, step in zip(frames, steps, expected, strict=True):
        picture = np.asarray(PIL.Image.open(io.BytesIO(frame.decoded_message.data)))
        assert picture == pytest.approx(step.observation["eye"].astype(float), abs=2)
        assert (found["reward"], found["observation"]["q"]) == (
            step.reward,
            [*step.observation["q"]],
        )


def test_check_finds_gaps_repeats_and_saturation(cli, run, tmp_path):
    code, output, _ = cli("data", "check", run)
    assert code == 0 and "9: policy 7, fallback 0, human 2" in output
    bad = [
        replace(s, applied=np.float32([1, 5])) if s.index else s
        for s in episode(1, 8, truncated=True)
    ]
    bad[2] = replace(bad[2], observation={**bad[2].observation, "eye": bad[1].observation["eye"]})
    bad[3] = replace(bad[3], skipped_ticks=2)
    del bad[5]
    code, output, _ = cli("data", "check", stored(tmp_path / "bad", bad, spec=SPEC), "--json")
    found = json.loads(output)
    assert (code, found["gaps"], found["repeated_frames"]) == (1, 2, {"eye": 1, "odd": 0})
    assert found["saturated"] == {"pan": 1, "grip": 0} and len(found["problems"]) == 3
    assert "episode 1, step 3; episode 2, step 6" in found["problems"][0]
