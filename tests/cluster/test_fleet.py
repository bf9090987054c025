"""Robots and servers that come and go while one policy trains."""

import os
import signal

import pytest
from support import free_endpoint, status, stored_steps, wait_for

from robolearn.data.run import Run
from robolearn.data.status import last_report

pytestmark = pytest.mark.slow
ROBOT = ("--robot", "robots:Counter", "--period", 0.05)
SMALL = ("--width", 8, "--batch-size", 8, "--warmup-steps", 10)


def test_robots_join_freeze_and_die_while_the_others_go_on(processes, tmp_path, cli):
    run = tmp_path / "run"
    train = processes.start("train", run, *ROBOT, "--robots", 3, *SMALL)

    def robot(name):
        return next((each for each in status(run)["robots"] if each["name"].endswith(name)), {})

    wait_for(lambda: all(robot(f"Counter {n}").get("steps") for n in (1, 2, 3)))
    guest = processes.start("robot", *ROBOT, "--run", run, "--name", "guest")
    wait_for(lambda: robot("guest").get("steps", 0) > 10)
    assert "guest: running" in cli("status", run)[1]
    guest.interrupt()
    wait_for(lambda: not robot("guest"))

    frozen, dead = robot("1")["pid"], robot("2")["pid"]
    os.kill(frozen, signal.SIGSTOP)
    os.kill(dead, signal.SIGKILL)
    before, updates = robot("3")["steps"], status(run)["updates"]
    wait_for(lambda: robot("1")["state"] == robot("2")["state"] == "silent")
    wait_for(lambda: robot("3")["steps"] > before + 20 and status(run)["updates"] > updates)
    os.kill(frozen, signal.SIGCONT)
    wait_for(lambda: robot("1")["state"] == "running" and robot("1")["missed_deadlines"] > 20)
    assert train.says("killed by signal 9; the other robots go on")
    train.send_signal(signal.SIGINT)
    train.finish(code=1)
    assert status(run)["steps"] == sum(step.index > 0 for step in stored_steps(run))


def test_weights_come_through_a_relay_and_from_the_learner_once_that_is_gone(
    processes, tmp_path, cli
):
    cli("keys", tmp_path / "keys")
    learner, relay = free_endpoint(), free_endpoint()
    processes.start("learn", "learner", "--listen", learner, "--keys", "keys/learn", *SMALL)
    servers = {}
    for name, flag in {"parent": "--relay", "child": "--weights-from"}.items():
        socket, keys = f"ipc://{name}.socket", ("--keys", "keys/serve")
        flags = ("--listen", socket, "--learner", learner, flag, relay, *keys)
        servers[name] = processes.start("serve", name, *flags)
        processes.start("robot", *ROBOT, "--server", socket)

    def report(name):
        return last_report(Run(tmp_path / name), "learn" if name == "learner" else "serve")

    def follows_for(versions):
        first = report("child")["policy_version"]
        wait_for(lambda: report("child")["policy_version"] > first + versions)

    # Each service reports on its own clock, and without these fields until it has a robot.
    wait_for(lambda: report("child").get("relayed") and report("parent").get("policy_version"))
    wait_for(lambda: report("learner").get("weights_sent"))
    sent, version = report("learner")["weights_sent"], report("parent")["policy_version"]
    follows_for(20)
    published = report("parent")["policy_version"] - version
    assert report("learner")["weights_sent"] - sent < 1.4 * published  # and not twice
    servers["parent"].kill()
    wait_for(lambda: not report("child")["relayed"])
    follows_for(5)
