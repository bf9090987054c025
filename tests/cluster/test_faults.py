"""Kill, stall and starve the real processes. benchmarks/ does the same at length."""

import itertools
import json
import os
import random
import resource
import select
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from robots import SlowReset
from support import ROOT, free_endpoint, is_alive, make_checkpoint, status, stored_steps, wait_for

from robolearn.core.process import Shutdown
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.policy_store import resolve
from robolearn.data.run import Run
from robolearn.data.status import read_status
from robolearn.wire.endpoint import Endpoint

SMALL = ("--warmup-steps", 20, "--batch-size", 16, "--width", 16)


def stored_counts(run):
    stamps = (step.observation["count"].data for step in stored_steps(run) if step.index)
    return [int(np.frombuffer(stamp, "<f4")[0]) for stamp in stamps]


def grows(run, key, by):
    start = status(run)[key]
    return wait_for(lambda: status(run)[key] >= start + by)


def kill(run, role, number=signal.SIGKILL):
    [pid] = wait_for(lambda: status(run)["pids"][role])
    os.kill(pid, number)
    return pid


def robot_state(run):
    return "".join(robot["state"] for robot in status(run)["robots"])


@pytest.mark.slow
def test_a_dead_learner_is_restarted_and_no_step_is_lost(processes, tmp_path, calls):
    run = tmp_path / "run"
    train = processes.start(
        "train", run, "--robot", "robots:Counter", "--checkpoint-seconds", 0.3, *SMALL
    )
    grows(run, "updates", 20)
    kill(run, "learn")
    wait_for(lambda: list(Run(run).outbox.glob("*.log")))
    grows(run, "stored_steps", 50)
    grows(run, "policy_version", 2)
    kill(run, "learn")  # and end while it is away
    said = train.interrupt()
    assert "`robolearn learn` was killed by signal 9; starting it again" in said
    assert "stopped, because" not in said
    assert stored_counts(run) == list(range(1, calls().count("apply") + 1))


@pytest.mark.slow
def test_hardware_obeys_with_the_others_stalled_and_waits_after_an_outage(
    processes, tmp_path, calls, cli
):
    run = tmp_path / "run"
    train = processes.start(
        "train", run, "--robot", "robots:Hardware", *SMALL, "--updates-per-step", 50
    )
    wait_for(lambda: robot_state(run) == "not armed yet")
    assert calls() == []
    assert cli("arm", run)[:2] == (0, "robots:Hardware: armed\n")
    grows(run, "steps", 40)

    assert cli("pause", run)[0] == 0
    wait_for(lambda: robot_state(run) == "paused")
    moves = calls().count("apply")
    grows(run, "updates", 20)
    assert (calls().count("apply"), calls()[-1]) == (moves, "stop")
    assert cli("arm")[0] == 0
    grows(run, "steps", 5)

    for role in ("serve", "learn"):
        kill(run, role, signal.SIGSTOP)
    assert cli("estop", run)[0] == 0 and "estop" in calls()
    assert cli("status", run)[0] == 0
    for role in ("serve", "learn"):
        kill(run, role, signal.SIGCONT)
    wait_for(lambda: robot_state(run) == "emergency stop")
    wait_for(lambda: cli("arm", run)[0] == 0)
    grows(run, "steps", 5)

    kill(run, "serve")
    wait_for(lambda: "does not answer" in robot_state(run))  # as told to the restarted server
    assert calls()[-1] == "stop"
    assert cli("arm", run)[0] == 0
    grows(run, "stored_steps", 5)
    train.interrupt()
    counts = stored_counts(run)
    assert counts == sorted(set(counts))


@pytest.mark.slow
def test_killing_everything_loses_under_a_second_and_the_run_resumes(
    processes, train_here, tmp_path, calls
):
    run = tmp_path / "run"
    train = processes.start("train", run, "--robot", "robots:Counter", *SMALL)
    grows(run, "updates", 20)
    kill(run, "learn", signal.SIGSTOP)  # so that the server's outbox is all that there is
    grows(run, "steps", 100)
    pids = [train.pid, *itertools.chain(*status(run)["pids"].values())]
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not any(map(is_alive, pids)) and not status(run)["running"])
    taken = calls().count("apply")

    train_here(run, "--resume", "--steps", 10)
    counts = stored_counts(run)
    kept = len(counts) - 10
    assert counts == [*range(1, kept + 1), *range(1, 11)]
    assert taken - kept <= 1 / 0.02
    assert read_status(Run(run))["stored_steps"] == len(counts)


def test_the_robot_stops_and_all_is_saved_when_the_supervisor_is_killed(processes, tmp_path, calls):
    run = tmp_path / "run"
    train = processes.start("train", run, "--robot", "robots:Counter")
    grows(run, "stored_steps", 10)
    pids = list(itertools.chain(*status(run)["pids"].values()))
    train.kill()
    wait_for(lambda: not any(map(is_alive, pids)))
    assert calls()[-1] == "stop"
    assert Checkpoint.load(resolve(str(run))).manifest.steps >= 10


@pytest.mark.parametrize("way", ["estop", pytest.param("ctrl-c", marks=pytest.mark.slow)])
def test_a_robot_that_is_busy_homing_can_be_stopped(processes, tmp_path, calls, cli, way):
    make_checkpoint(SlowReset.spec).save(tmp_path / "policy.safetensors")
    server = free_endpoint()
    processes.start("serve", "run", "--listen", server, "--checkpoint", "policy.safetensors")
    robot = processes.start("robot", "--robot", "robots:SlowReset", "--server", server)
    assert robot.says("waiting for `robolearn arm`")
    assert cli("arm", tmp_path / "run")[0] == 0
    wait_for(lambda: "homing" in calls())
    if way == "estop":
        assert cli("estop")[0] == 0 and robot.says("emergency stop")
    robot.interrupt()
    assert calls() == ["homing", "estop", "reset", "stop", "stop"]


@contextmanager
def flaky_relay(to):
    """Relay TCP to a local endpoint, and hang up in mid-message after every few thousand bytes."""
    done, rng, cuts = Shutdown(), random.Random(0), []

    def relay(listener):
        while not done.requested:
            if not select.select([listener], [], [], 0.1)[0]:
                continue
            with suppress(OSError), listener.accept()[0] as near:  # noqa: SIM117
                with socket.create_connection(("127.0.0.1", Endpoint.parse(to).port)) as far:
                    budget = rng.randint(3000, 6000)
                    while budget > 0 and not done.requested:
                        for source in select.select([near, far], [], [], 0.1)[0]:
                            data = source.recv(budget if source is near else 2**16)
                            (far if source is near else near).sendall(data)
                            budget -= len(data) * (source is near) if data else budget
                    cuts.append(budget)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = done.spawn(relay, listener)
        yield f"tcp://127.0.0.1:{listener.getsockname()[1]}", cuts
        done.request()
        thread.join()


@pytest.mark.slow
def test_every_step_arrives_once_over_a_link_that_keeps_breaking(processes, tmp_path):
    server, learner = free_endpoint(), free_endpoint()
    with flaky_relay(learner) as (relay, cuts):
        processes.start("learn", "far", "--listen", learner, "--insecure", *SMALL)
        processes.start("serve", "near", "--listen", server, "--learner", relay)
        flags = ("--server", server, "--steps", 200, "--period", 0.01, "--watchdog", 60)
        processes.run("robot", "--robot", "robots:Counter", *flags)
        wait_for(lambda: status(tmp_path / "near")["stored_steps"] >= 200)
    assert len(cuts) >= 4
    assert stored_counts(tmp_path / "far") == list(range(1, 201))


def test_an_endless_config_file_is_refused_within_a_memory_cap(processes):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    single = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    options = {"code": 2, "preexec_fn": cap, "env": single}
    assert "1 MiB" in processes.run("train", "run", "--config", "/dev/zero", **options)
    assert "not a file" in processes.run("eval", "/dev/zero", "--robot", "sim-reach", **options)


@pytest.mark.slow
def test_the_long_fault_suite_in_short():
    def benchmark(name, *flags):
        script = ROOT / "benchmarks" / name
        output = subprocess.check_output([sys.executable, script, *map(str, flags)], timeout=400)
        return [json.loads(line) for line in output.splitlines()]

    *victims, total = benchmark("kills.py", "--kills", 6)  # each kind of victim once
    assert total["doubled"] == 0 and total["stored"] == total["counted_as_stored"]
    assert [v["most_steps_lost"] for v in victims if v["victim"].startswith("learn")] == [0, 0]
    assert benchmark("junk.py", "--messages", 2000)[0]["refused"] > 1000


@pytest.mark.slow
def test_a_full_disk_ends_the_run_cleanly_with_the_last_state_intact(
    processes, train_here, tmp_path
):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3 * 2**20, 3 * 2**20))

    run, flags = tmp_path / "run", ("--robot", "sim-reach", "--period", 0.01, *SMALL)
    assert "disk is full" in processes.run("train", run, *flags, code=1, preexec_fn=limit_files)
    before = read_status(Run(run))["stored_steps"]
    assert before > 50 and Checkpoint.load(resolve(str(run)))
    train_here(run, "--resume", "--steps", 5)
    assert read_status(Run(run))["stored_steps"] >= before + 5
