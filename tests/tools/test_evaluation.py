import copy
import itertools
import json
import shutil
from dataclasses import replace

import av
import numpy as np
import PIL.Image
import pytest
from learners import trained
from lockstep import LockstepTrainer
from robots import Aim, Dot, Hardware
from support import make_checkpoint, status

import robolearn
from robolearn.core.settings import read_assignments
from robolearn.data.checkpoint import read_manifest
from robolearn.data.policy_store import resolve
from robolearn.data.run import Run
from robolearn.telemetry.events import Tail
from robolearn.tools.evaluate import perturbed

AIM = ("--robot", "robots:Aim", "--pace", "lockstep")


@pytest.fixture
def saved(tmp_path):
    trained("ppo").checkpoint().save(path := tmp_path / "aim.safetensors")
    return path


@pytest.fixture
def evaluate(cli, saved):
    def run(*flags, ref=saved, robot=AIM):
        code, output, errors = cli("eval", ref, *robot, "--json", *flags)
        assert code == 0, errors
        return json.loads(output)

    return run


def untrained(folder, robot):
    LockstepTrainer("ppo", robot).checkpoint().save(path := folder / "untrained.safetensors")
    return {"ref": path, "robot": ("--robot", robot, "--pace", "lockstep")}


def test_the_mean_comes_with_an_interval_and_a_success_rate(evaluate, cli, saved):
    result = evaluate()
    low, high = result["confidence_interval"]
    assert low < result["mean_return"] == pytest.approx(np.mean(result["returns"])) and high > low
    assert result["success_rate"] > 0.7
    assert evaluate("--success-return", np.median(result["returns"]))["success_rate"] == 0.5
    assert "with 95% confidence\nsuccess rate" in cli("eval", saved, *AIM)[1]
    assert (
        robolearn.evaluate(saved, robot="robots:Aim", pace="lockstep")["returns"]
        == result["returns"]
    )


def test_success_is_an_environments_threshold_or_else_unknown(evaluate, tmp_path):
    assert evaluate(**untrained(tmp_path, "gym:CartPole-v1"))["success_rate"] == 0
    assert evaluate(**untrained(tmp_path, "robots:Dot"))["success_rate"] is None


def test_sampling_is_seeded_by_episode(evaluate):
    sampled = evaluate("--sample")
    assert sampled == evaluate("--sample") and sampled["mean_return"] < evaluate()["mean_return"]
    assert evaluate("--sample", "--seed", 4, "--episodes", 2)["returns"] == sampled["returns"][4:6]


def test_no_parameter_noise_gives_the_clean_actions_and_the_source_is_never_changed(evaluate):
    source, rng = make_checkpoint(Dot.spec).policy_alone(), np.random.default_rng(0)
    before = copy.deepcopy(source.tensors)
    np.testing.assert_equal(perturbed(source, 0, rng).tensors, before)
    noisy = perturbed(source, 0.1, rng).tensors
    changed = {name for name, tensor in source.tensors.items() if (tensor != noisy[name]).any()}
    assert changed == {name for name in noisy if ".actor." in name}
    np.testing.assert_equal(source.tensors, before)
    assert evaluate("--parameter-noise", 0) == evaluate()


def test_parameter_noise_is_drawn_once_an_episode(evaluate, tmp_path, monkeypatch):
    monkeypatch.setattr("robots.Aim.see", lambda self: {"where": [1500]})
    evaluate("--parameter-noise", 0.02, "--episodes", 3, "--log", log := tmp_path / "log")
    steps = [json.loads(line) for line in log.read_text().splitlines()]
    assert len({(step["episode"], *step["action"]) for step in steps if step["step"]}) == 3
    assert len({step["action"][0] for step in steps if step["step"]}) == 3


@pytest.mark.parametrize(("wanted", "factor"), [(None, 1), (1e-6, 1 / 1.01), (5, 1.01)])
def test_parameter_noise_is_fixed_or_adapts(evaluate, wanted, factor):
    flags = ("--noise-distance", wanted) if wanted else ()
    noises = evaluate("--parameter-noise", 0.1, "--episodes", 3, *flags)["parameter_noise"]
    assert [each["deviation"] for each in noises] == pytest.approx(0.1 * factor ** np.arange(3))
    assert all(each["distance"] > 0 for each in noises)


def test_the_log_holds_every_step_of_the_scenario(evaluate, tmp_path):
    scenario = ("--env-arg", "bonus=2", "--reset-option", "steps=3", "--episodes", 2)
    result = evaluate(*scenario, "--log", log := tmp_path / "steps.jsonl")
    steps = [json.loads(line) for line in log.read_text().splitlines()]
    assert [(s["episode"], s["step"]) for s in steps] == [(e, i) for e in (0, 1) for i in range(4)]
    assert sum(step["reward"] for step in steps[:4]) == result["returns"][0] > 5
    assert steps[3]["truncated"] and steps[3]["source"] == "policy"
    assert 100 <= steps[3]["action"][0] <= 300 and steps[0]["observation"]["where"][0] > 1000


def test_the_result_and_the_log_say_why_each_episode_ended(
    evaluate, cli, saved, tmp_path, monkeypatch
):
    apply, calls = Aim.apply, itertools.count()

    def stall_once(self, action):
        if next(calls) == 12:
            raise robolearn.Fault("The elbow has stalled", "Free it")
        return apply(self, action)

    monkeypatch.setattr(Aim, "apply", stall_once)
    result = evaluate("--episodes", 2, "--log", log := tmp_path / "steps.jsonl")
    steps = [json.loads(line) for line in log.read_text().splitlines()]
    ends = [(step["step"], step["end_reason"]) for step in steps if step["truncated"]]
    assert ends == [(10, "time limit"), (2, "the elbow has stalled"), (10, "time limit")]
    assert result["end_reasons"] == ["time limit"] * 2
    assert "time limit (10)" in cli("eval", saved, *AIM)[1]


def test_an_environment_gets_its_arguments_and_options(evaluate, tmp_path):
    (config := tmp_path / "c.toml").write_text("reset_option = { x_init = 0, y_init = 0 }")
    flags = ("--env-arg", "g=0", "--env-arg", "max_episode_steps=9", "--config", config)
    pendulum = untrained(tmp_path, "gym:Pendulum-v1")
    assert evaluate(*flags, **pendulum)["mean_return"] > -0.01
    assert -60 < evaluate("--episode-steps", 5, **pendulum)["mean_return"] < -1


def test_values_are_read_as_people_type_them():
    typed = ["a=1e-3", "b=TRUE", "c=[1, 2]", "d=4x4", "e='7'", "F = x=y", "g=None", "h=007", "i="]
    expected = [0.001, True, [1, 2], "4x4", "7", "x=y", None, "007", ""]
    assert read_assignments(typed) == dict(zip("abcdeFghi", expected, strict=True))


def test_a_video_shows_the_cameras_or_else_the_rendering(evaluate, tmp_path):
    gif, mp4 = tmp_path / "a film.GIF", tmp_path / "a film.mp4"
    evaluate("--video", gif, "--episodes", 4, **untrained(tmp_path, "robots:Dot"))
    with PIL.Image.open(gif) as film:
        assert film.size == (256, 192) and film.n_frames > 5
        assert abs(np.asarray(film.convert("RGB"))[100] - [20, 60, 240]).sum(1).min() < 20
    flags = ("--video", mp4, "--episodes", 1, "--episode-steps", 6)
    evaluate(*flags, **untrained(tmp_path, "gym:Pendulum-v1"))
    with av.open(str(mp4)) as film:
        frames = [frame.to_ndarray(format="rgb24") for frame in film.decode(video=0)]
        assert len(frames) == 7 and film.streams.video[0].average_rate == 20
        assert frames[0].std() > 10


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--env-arg", "bonus"), "not KEY=VALUE"),
        (("--env-arg", "malus=1"), "With --env-arg it takes bonus"),
        (("--reset-option", "stpes=1"), "With --reset-option it takes steps"),
        (("--noise-distance", 0.1), "Give --parameter-noise too"),
        (("--video", "film.avi"), "Name a .gif or an .mp4"),
        (("--video", "film.gif"), "nothing to film"),
        (("--log", "no/such/folder.jsonl"), "in a folder that exists"),
    ],
)
def test_bad_input_is_explained(cli, saved, flags, cause):
    code, _, errors = cli("eval", saved, *AIM, *flags)
    assert code == 2 and cause in errors


def test_best_goes_by_evaluations_once_there_are_any(tmp_path):
    run, whole = Run(tmp_path), make_checkpoint(Dot.spec)

    def save(steps, score, updates=1):
        manifest = replace(whole.manifest, steps=steps, score=score, updates=updates)
        replace(whole, manifest=manifest).save(run.checkpoint_path(steps))

    for steps, score in ((1, 0.0), (2, 5.0), (3, 9.0), (4, 1.0)):
        save(steps, score)
    assert read_manifest(resolve(f"{run}@best")).steps == 3
    for steps, earned in ((1, 8.0), (2, 7.0)):
        run.save_evaluation(run.checkpoint_path(steps), 1, earned)
    run.prune_checkpoints(keep=1)
    assert read_manifest(resolve(f"{run}@best")).steps == 1
    assert [path.name[-6:] for path in run.checkpoint_path(1).parent.glob("*.json")] == ["1.json"]
    save(1, 0.0, updates=2)  # other weights than were evaluated
    assert read_manifest(resolve(f"{run}@best")).steps == 4


@pytest.mark.slow
def test_an_evaluator_beside_training_scores_checkpoints_and_changes_nothing(train_here, tmp_path):
    flags = (*AIM, "--algo", "ddpg", "--steps", 600, "--seed", 0, "--warmup-steps", 200)
    marks = ("--checkpoint-steps", 200, "--updates-per-step", 0.5, "--discount", 0.3)
    train_here("alone", *flags, *marks)
    train_here("run", *flags, *marks, "--eval-episodes", 5)
    run = Run(tmp_path / "run")
    events = [event for event in Tail(run.events).events() if event["kind"] == "evaluation"]
    scores = {event["steps"]: event["mean_return"] for event in events}
    assert scores[600] > -1 > scores[0]
    assert read_manifest(resolve(f"{run}@best")).steps == max(scores, key=scores.get)
    assert status(run.path)["stored_steps"] == 600
    alone = shutil.copy(resolve(str(tmp_path / "alone")), tmp_path)
    settings = {"robot": "robots:Aim", "pace": "lockstep", "episodes": 5}
    assert robolearn.evaluate(alone, **settings)["mean_return"] == scores[600]


def test_an_evaluator_never_opens_hardware(processes, tmp_path):
    make_checkpoint(Hardware.spec).save(Run(tmp_path / "run").checkpoint_path(0))
    said = processes.run("eval", "run", "--follow", "--robot", "no:Such", code=2)
    assert "this one is hardware" in said
