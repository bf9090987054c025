"""What the docs of release 0.1 showed keeps working, and the protocol keeps its bytes."""

import inspect
import json
import pkgutil
import re
import shutil
from itertools import product
from pathlib import Path

import pytest
from documented import metric_names, parse
from google.protobuf import text_format
from support import GOLDEN

from robolearn.wire.v1 import control_pb2, learner_pb2, robot_pb2

COMMANDS = re.findall(
    r"(?m)^([^#\s].*)\n((?: .*\n)*)", Path(__file__).with_name("released_commands.txt").read_text()
)

# Each name with its arguments: those that may be given in order, and after * those given by name.
SIGNATURES = """
    Image(height, width, channels)  Box(low, high, units, names)  Discrete(counts, names)
    Spec(observations, action, period, simulated)
    Reading(observation, reward, terminated, truncated, *, age, success)
    Limits(control, positions, min_position, max_position, max_speed, max_change, max_sensor_age,
           fallback)
    Fault(cause, remedy)  InputError(cause, remedy)  RobolearnError(cause, remedy)
    Robot.engage()  Robot.reset(self, seed)  Robot.read()  Robot.apply(self, action)  Robot.stop()
    Robot.estop()  Robot.render()  Robot.close()
    train(run, *, callbacks, quiet)  evaluate(ref)  tune(run)
    kit.Algorithm(spec, config, device)  kit.Algorithm.learn(self, batch, plan)
    kit.Algorithm.fits(spec)  kit.AlgorithmSettings()
    kit.Transitions(batch_size, n_step, discount, replay_size, warmup_steps, updates_per_step)
    kit.Rollouts(batch_size, warmup_steps, segment_steps, max_lag, replay_ratio, replay_size)
    kit.Batch(*, before, action, reward, discount, after)
    kit.Rollout(*, seen, moved, action, reward, continues, drawn, sample, log_prob)
    kit.Adam(weights, rate, *, clip, l2)  kit.minimise(losses)  kit.initialise(network)
    kit.vtrace(reward, discount, value, ratio, trace_decay)
"""
STATUS_KEYS = """
    steps stored_steps updates episodes missed_deadlines refused_messages lag dropped_share
    unassisted_success mean_return findings checkpoint running robots dashboard
"""
METRICS = """
    steps_total stored_steps_total updates_total episodes_total missed_deadlines_total
    refused_messages_total mean_return unassisted_success steps_per_second updates_per_second
    latency_seconds policy_age processes finding
"""

MESSAGES = {**vars(robot_pb2), **vars(learner_pb2), **vars(control_pb2)}
WIRE = [
    *(GOLDEN / "wire-1.txt").read_text().split("\n\n"),
    'Step\nend_reason: "time"\n7a0474696d65',
    "Idle\ncuts_episode: true\n1001",
]


@pytest.mark.parametrize(("commands", "flags"), COMMANDS, ids=[line[:40] for line, _ in COMMANDS])
def test_commands_keep_their_flags(commands, flags):
    for command in commands.split("|"):
        for words in product(*(word.strip("{}").split(",") for word in command.split())):
            assert not set(flags.split()) - parse(words), words


@pytest.mark.parametrize("signature", re.findall(r"[\w.]+\([^)]*\)", SIGNATURES))
def test_python_names_keep_their_arguments(signature):
    name, _, arguments = signature.partition("(")
    in_order, _, by_name = (re.findall(r"\w+", part) for part in arguments.partition("*"))
    found = list(inspect.signature(pkgutil.resolve_name(f"robolearn.{name}")).parameters)
    assert found[: len(in_order)] == in_order and set(by_name) <= set(found)


def test_status_keeps_its_keys(cli, tmp_path):
    code, output, _ = cli("status", shutil.copytree(GOLDEN / "run-1", tmp_path / "run"), "--json")
    assert code == 0 and not set(STATUS_KEYS.split()) - json.loads(output).keys()


def test_prometheus_keeps_its_metrics(tmp_path):
    assert not {f"robolearn_{name}" for name in METRICS.split()} - metric_names(tmp_path)


@pytest.mark.parametrize("entry", WIRE, ids=lambda entry: entry.split()[0])
def test_each_message_keeps_its_bytes(entry):
    kind, text, digits = entry.strip().splitlines()
    message = text_format.Parse(text, MESSAGES[kind]())
    assert MESSAGES[kind].FromString(bytes.fromhex(digits)) == message
    assert message.SerializeToString(deterministic=True).hex() == digits
