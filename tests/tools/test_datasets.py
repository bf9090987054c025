"""Dataset export and import, checked against each format's own reader and writer.

tests/golden/lerobot-3 was written by LeRobot 0.4.4, from tests/lerobot_side.py.
"""

import io
import json
import os
import shutil
import subprocess
from dataclasses import replace
from itertools import pairwise

import gymnasium as gym
import lerobot_side
import minari
import numpy as np
import PIL.Image
import pyarrow.parquet
import pytest
from dataset_files import DEGREES, JOINTS, LEROBOT, imported, outcome
from mcap.reader import make_reader
from mcap_protobuf.decoder import DecoderFactory
from minari.data_collector import EpisodeBuffer
from stored_runs import write_run
from support import GOLDEN, make_step, status

from robolearn import Box, Discrete, Image, Spec
from robolearn.core.spec import Provenance
from robolearn.core.step import Source, Step
from robolearn.data.episodes import read_episodes, stored_spec
from robolearn.data.run import Run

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
    return write_run(tmp_path / "my run", *EPISODES, spec=SPEC)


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


def test_lerobot_keeps_everything_in_columns_that_mean_what_they_do_there(cli, run):
    there, back = round_trip(cli, run, "lerobot")
    for found, expected in zip(back, EPISODES, strict=True):
        assert list(map(outcome, found)) == list(map(outcome, expected))
        assert_sees_the_same(found, expected, 3)
    rows = pyarrow.parquet.read_table(there / "data").to_pydict()
    assert np.flatnonzero(rows["next.done"]).tolist() == [4, 8]
    assert np.flatnonzero(rows["next.truncated"]).tolist() == [8]
    assert np.flatnonzero(rows["next.success"]).tolist() == [4]
    assert np.flatnonzero(rows["complementary_info.is_intervention"]).tolist() == [1, 6]


ENDINGS = [
    *EPISODES,
    episode(3, 5, terminated=True, success=False, end_reason="fell over"),
    episode(4, 5, terminated=True, end_reason="terminated"),
    episode(5, 3, truncated=True, partial=True, skipped_ticks=2, end_reason="paused"),
    episode(6, 2),
]


def assert_has_the_endings(run, which=slice(None)):
    lasts = [steps[-1] for steps in read_episodes(run)]
    assert list(map(outcome, lasts)) == [outcome(steps[-1]) for steps in ENDINGS[which]]
    assert [last.partial for last in lasts] == ([False] * 4 + [True] * 2)[which]
    assert [last.skipped_ticks for last in lasts] == [0, 0, 0, 0, 2, 0][which]
    reasons = ["success", "time limit", "fell over", "terminated", "paused", "end of the recording"]
    assert [last.end_reason for last in lasts] == reasons[which]


@pytest.mark.parametrize("kind", ["lerobot", "minari"])
def test_an_export_keeps_how_episodes_ended_and_what_gave_them_meaning(cli, tmp_path, kind):
    meaning = Provenance({"pan": (10, 1)}, {"eye": (0, 0, 1, 1)}, {"colour": '"red"'})
    ours = write_run(tmp_path / "ours", *ENDINGS, spec=replace(SPEC, provenance=meaning))
    assert cli("data", "export", ours, tmp_path / "out-v0", "--format", kind)[0] == 0
    today = Provenance({"pan": (36, 1)}, {"eye": (0, 0, 0.5, 0.5)}, {"colour": '"blue"'})
    imported(cli, tmp_path, replace(SPEC, provenance=today), source=tmp_path / "out-v0")
    assert_has_the_endings(Run(tmp_path / "new"))
    assert stored_spec(Run(tmp_path / "new")).provenance == meaning


def test_an_export_is_not_taken_for_other_units_or_another_kind_of_action(cli, run, tmp_path):
    cli("data", "export", run, tmp_path / "out", "--format", "minari")
    spec = replace(SPEC, action=replace(SPEC.action, units="deg/s"))
    assert "is in rad/s" in imported(cli, tmp_path, spec, source=tmp_path / "out")
    spec = replace(SPEC, action=replace(SPEC.action, names=["grip", "pan"]))
    assert "--reorder" in imported(cli, tmp_path, spec, source=tmp_path / "out")
    spec = replace(SPEC, action=replace(SPEC.action, high=[0.1, 9]))
    assert "Raise the robot's limits" in imported(cli, tmp_path, spec, source=tmp_path / "out")
    joints = replace(SEEN["q"], units="mm")
    moves = Spec(SEEN | {"q": joints}, Box([-9] * 2, [9] * 2, "mm"), 0.04)
    ours = write_run(tmp_path / "moves", *EPISODES, spec=moves)
    cli("data", "export", ours, tmp_path / "moves-v0", "--format", "minari")
    goals = replace(moves, action=joints)
    assert "only one is a position" in imported(cli, tmp_path, goals, source=tmp_path / "moves-v0")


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
        assert (frame["next.reward"], frame["next.done"]) == (after.reward, after.is_last)
        assert frame["observation.state"] == [before.index, *before.observation["q"]]
        for name in SPEC.cameras:
            expected = [before.observation[name].mean()] * 3
            assert frame[f"observation.images.{name}"] == pytest.approx(expected, abs=3)
    lerobot("write", tmp_path / "theirs")
    assert_is_the_recording(
        imported(cli, tmp_path, LIKE_LEROBOT, *DEGREES, source=tmp_path / "theirs")
    )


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
    assert_is_the_recording(imported(cli, tmp_path, LIKE_LEROBOT, *DEGREES))


def like(**changes):
    seen = {name: changes.pop(name) for name in ("joints", "side") if name in changes}
    return replace(LIKE_LEROBOT, observations={**LIKE_LEROBOT.observations, **seen}, **changes)


RADIANS = Box([-2] * 6, [2] * 6, "rad", JOINTS)


@pytest.mark.parametrize(
    ("spec", "given", "field", "remedy", "check"),
    [
        (like(), [], "'next.reward'", DEGREES, lambda steps: steps[-1].reward == 1),
        (
            like(joints=RADIANS),
            DEGREES,
            "'observation.state' has shoulder_pan from 0 to 18",
            ["--scale", "joints=0.01745"],
            lambda steps: steps[0].observation["joints"][3] == pytest.approx(1.047),
        ),
        (
            like(action=replace(ARM, names=JOINTS[::-1])),
            DEGREES,
            "'action' holds shoulder_pan, shoulder_lift",
            ["--reorder"],
            lambda steps: steps[1].applied.tolist() == [20, 0, 60, 10, -29.5, 1],
        ),
        (
            like(period=0.1),
            DEGREES,
            "fps is 30, and the robot takes 10",
            ["--resample"],
            lambda steps: [step.applied[0] for step in steps[1:]] == [5, 8, 11],
        ),
        (
            replace(LIKE_LEROBOT, observations={"joints": ARM, "side": Image(6, 8, 1)}),
            DEGREES,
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
    flags = (*DEGREES, "--field", "side=observation.images.top")
    assert "would both be" in imported(cli, tmp_path, like(side=Image(6, 8)), *flags)


def test_radians_do_not_pass_for_small_degrees(cli, tmp_path):
    wide = Box([-99] * 2, [99] * 2, "deg")
    ours = write_run(tmp_path / "ours", *EPISODES, spec=SPEC)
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
        cli, tmp_path, LIKE_LEROBOT, *DEGREES, source=tmp_path / "copy"
    )


@pytest.mark.parametrize("name", ["exported-1/lerobot", "exported-1/minari-v0"])
def test_a_stored_export_comes_back(cli, tmp_path, name):
    assert cli("data", "import", GOLDEN / name, tmp_path / "back")[0] == 0
    assert stored_spec(Run(tmp_path / "back")) == SPEC
    [steps] = read_episodes(Run(tmp_path / "back"))
    assert list(map(outcome, steps)) == list(map(outcome, EPISODES[0]))


@pytest.mark.parametrize("name", ["exported-2/lerobot", "exported-2/minari-v0"])
def test_a_stored_export_of_format_2_comes_back(cli, tmp_path, name):
    assert cli("data", "import", GOLDEN / name, tmp_path / "back")[0] == 0
    assert_has_the_endings(Run(tmp_path / "back"), slice(3, 5))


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
