"""`data list`, `check`, `drop` and `restore`."""

import json
import shutil
import threading
from dataclasses import replace

import numpy as np
import pytest
from stored_runs import SPEC, cut_run, write_run
from support import GOLDEN, make_step

from robolearn import Box, Image, Spec
from robolearn.core.step import Source, Step
from robolearn.data.episodes import dropped_episodes, read_episodes, set_dropped
from robolearn.data.run import Run


def listed(cli, run, *keys):
    episodes = json.loads(cli("data", "list", run, "--json")[1])
    return [tuple(each[key] for key in keys) for each in episodes]


def write(run, *episodes):
    """Append one recording session, with a (number, length, is_complete) for each episode."""
    steps = [
        make_step(SPEC, number, index, reward=index, truncated=is_complete and index == length)
        for number, length, is_complete in episodes
        for index in range(length + 1)
    ]
    write_run(run.path, steps)


def test_numbers_stay_as_the_log_grows_and_dropping_only_appends(cli, tmp_path):
    run = Run(tmp_path)
    write(run, (1, 2, True), (2, 3, False))
    assert cli("data", "drop", run, 2, 2)[1] == "dropped episode 2\n"
    write(run, (2, 4, True))
    before = {
        path: path.read_bytes() for path in tmp_path.rglob("*.*l*") if "live" not in path.parts
    }
    assert listed(cli, run, "number", "steps", "return", "dropped") == [
        (1, 2, 3, 0),
        (2, 3, 6, 1),
        (3, 4, 10, 0),
    ]
    assert json.loads(cli("data", "check", run, "--json")[1])["steps"] == 6
    assert cli("data", "list", run)[1].splitlines()[2].split() == (
        ["2", "3", "6", "cut", "policy", "3", "dropped", "unfinished"]
    )
    assert cli("data", "restore", run, 2)[0] == cli("data", "drop", run, 3, 1)[0] == 0
    assert [len(episode) - 1 for episode in read_episodes(run)] == [3]
    assert len(before) == 3 and all(p.read_bytes().startswith(data) for p, data in before.items())


@pytest.mark.parametrize("number", [0, -1, 2, "x"])
def test_a_wrong_number_drops_nothing(cli, tmp_path, number):
    write(Run(tmp_path), (1, 2, True))
    assert cli("data", "drop", tmp_path, 1, number)[0] == 2
    assert not dropped_episodes(Run(tmp_path))


@pytest.mark.parametrize(
    ("text", "cause"), [('{"format": 2}\n', "Upgrade"), ('{"format": 1}\n{"ame', "unreadable")]
)
def test_amendments_that_cannot_be_read_are_not_ignored(cli, tmp_path, text, cause):
    write(Run(tmp_path), (1, 2, True))
    (tmp_path / "amendments.jsonl").write_text(text)
    for arguments in (("check", tmp_path), ("drop", tmp_path, 1)):
        code, _, error = cli("data", *arguments)
        assert code == 2 and cause in error
    assert (tmp_path / "amendments.jsonl").read_text() == text


def test_drops_at_the_same_time_all_count(tmp_path):
    run = Run(tmp_path)
    threads = [threading.Thread(target=set_dropped, args=(run, [(1, n)], True)) for n in range(8)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert len(dropped_episodes(run)) == 8


def test_stored_amendments_still_apply(cli, tmp_path):
    run = shutil.copytree(GOLDEN / "recording-1", tmp_path / "run")
    shutil.copy(GOLDEN / "amendments-1.jsonl", run / "amendments.jsonl")
    assert listed(cli, run, "number", "dropped") == [(1, False), (2, True)]


def test_check_finds_gaps_repeats_and_saturation(cli, tmp_path):
    cameras = {"eye": Image(4, 4), "top": Image(4, 4, 1)}
    spec = Spec(cameras, Box([-1, 0], [1, 9], names=["pan", "grip"]), 0.04)

    def episode(action):
        steps = [make_step(spec)]
        for index in range(1, 9):
            fields = {"source": Source.HUMAN if index == 2 else Source.POLICY, "reward": index}
            fields |= {"applied": np.float32(action), "truncated": index == 8}
            steps.append(make_step(spec, 1, index, fill=index, **fields))
        return steps

    good = write_run(tmp_path / "good", episode([0, 5]), spec=spec)
    code, output, _ = cli("data", "check", good)
    assert code == 0 and "8: policy 7, fallback 0, human 1" in output
    bad = episode([1, 5])
    bad[2] = replace(bad[2], observation={**bad[2].observation, "eye": bad[1].observation["eye"]})
    bad[3] = replace(bad[3], skipped_ticks=2)
    del bad[5]
    code, output, _ = cli("data", "check", write_run(tmp_path / "bad", bad, spec=spec), "--json")
    found = json.loads(output)
    assert (code, found["gaps"], found["repeated_frames"]) == (1, 2, {"eye": 1, "top": 0})
    assert found["saturated"] == {"pan": 1, "grip": 0} and len(found["problems"]) == 3
    assert "episode 1, step 3; episode 2, step 6" in found["problems"][0]


def test_check_counts_cut_episodes_as_the_list_does(cli, tmp_path):
    run = cut_run(tmp_path)
    outcomes = listed(cli, run, "outcome")
    found = json.loads(cli("data", "check", run, "--json")[1])
    assert (found["episodes"], found["cut"]) == (len(outcomes), outcomes.count(("cut",))) == (5, 3)


@pytest.mark.parametrize(
    ("rewards", "problem"),
    [
        ([-0.1] * 700 + [1e6] + [-0.2] * 799, "episode 1, step 701 (1e+06)"),
        ([-1e6] + [0, 1] * 20, "episode 1, step 1 (-1e+06)"),
        ([-0.001] * 99 + [1000], None),
        ([-5000, -4000] * 20, None),
    ],
    ids=["glitch", "first", "bonus", "large"],
)
def test_check_finds_a_reward_out_of_scale(cli, tmp_path, rewards, problem):
    spec = Spec({"q": Box([0], [1])}, Box([-1], [1]), 0.04)
    seen, still = {"q": np.float32([0])}, np.float32([0])
    steps = [Step(1, n, seen, still if n else None, reward=r) for n, r in enumerate([0, *rewards])]
    steps[-1] = replace(steps[-1], terminated=True)
    code, output, _ = cli("data", "check", write_run(tmp_path / "run", steps, spec=spec))
    assert code == bool(problem) and (problem or "") in output
