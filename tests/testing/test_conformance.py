"""`robolearn check` passes what is right, and names what is wrong."""

import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import robots
from support import ROOT, free_endpoint, status

EXAMPLES = ROOT / "examples"


class Sleepy(robots.Counter):
    def read(self):
        time.sleep(self.spec.period)
        return super().read()


class InMotorUnits(robots.Counter):
    def apply(self, action):
        return 255 * super().apply(action)


class Unseeded(robots.Counter):
    def read(self):
        reading = super().read()
        noisy = {
            k: np.add(v, np.random.default_rng().random()) for k, v in reading.observation.items()
        }
        return replace(reading, observation=noisy)


class StopsOnlyWhenStarted(robots.Counter):
    def stop(self):
        self.motor.brake()


class Real(robots.Counter):
    spec = replace(robots.Counter.spec, simulated=False)

    def apply(self, action):
        raise RuntimeError("it moved")


@pytest.mark.parametrize(
    ("robot", "code", "finding"),
    [
        ("sim-reach", 0, "A seed repeats its episode"),
        ("gym:CartPole-v1", 0, "The reward never changed"),
        ("test_conformance:Sleepy", 1, "over half a period"),
        ("test_conformance:InMotorUnits", 1, "outside the action's range"),
        ("test_conformance:Unseeded", 1, "The same seed and actions give other observations"),
        ("test_conformance:StopsOnlyWhenStarted", 1, "stop() raised AttributeError"),
        ("test_conformance:Real", 0, "add --move"),
        ("test_conformance:Real --move", 1, "it moved"),
    ],
)
def test_a_robot_class(cli, robot, code, finding):
    result = cli("check", "--robot", *robot.split())
    assert result[0] == code and finding in result[1]


@pytest.fixture(scope="module")
def cpp_client(tmp_path_factory):
    if not (shutil.which("g++") and shutil.which("protoc")):
        pytest.skip("needs the Debian packages in examples/cpp/Makefile")
    build = tmp_path_factory.mktemp("cpp")
    subprocess.run(["make", "-C", EXAMPLES / "cpp", f"BUILD={build}"], check=True)
    return [build / "client"]


def checked(cli, command):
    endpoint = free_endpoint()
    with subprocess.Popen([*command, endpoint]) as client:
        code, output, _ = cli("check", "--listen", endpoint, "--json")
        client.kill()
    findings = json.loads(output)["findings"]
    return code, " ".join(each["text"] for each in findings if each["level"] != "ok")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        ("", "", ""),
        ("protocol_version=1", "protocol_version=0", "protocol_version is 0"),
        ('HasField("welcome")', 'HasField("wait")', "a step where a hello was due"),
        ('struct.pack("<f"', 'struct.pack("<d"', "does not hold 4 raw bytes"),
        ("index=index,", "index=2 * index,", "Step 2 of episode 1 came after step 0"),
        ("tick + PERIOD", "tick + PERIOD / 2", "its period is 0.04 s"),
        ("applied=tensor(speed)", "applied=tensor(0)", "never the action"),
        ("tick + 0.8 * PERIOD", "tick + 100", "stopped stepping"),
        ("== (step.episode, step.index)", "!= (0, 0)", "an answer to another step"),
        ("raise Forgotten", "return None", "did not say Hello"),
        ("simulated=True", "simulated=False", "would move it"),
    ],
)
def test_a_client(cli, tmp_path, old, new, finding):
    source = (EXAMPLES / "bare_client.py").read_text()
    assert old in source
    (tmp_path / "client.py").write_text(source.replace(old, new))
    code, found = checked(cli, [sys.executable, tmp_path / "client.py"])
    assert finding in found and bool(found) == bool(finding)
    assert code == (finding not in ("", "would move it"))


@pytest.mark.slow
@pytest.mark.parametrize("pace", ["realtime", "lockstep"])
def test_our_own_robot_process_conforms(cli, pace):
    robot = ("robot", "--robot", "sim-reach", "--pace", pace, "--server")
    assert checked(cli, [sys.executable, "-m", "robolearn", *robot]) == (0, "")


@pytest.mark.slow
def test_the_cpp_client_conforms(cli, cpp_client):
    assert checked(cli, cpp_client) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize("language", ["python", "c++"])
def test_a_client_trains_against_the_real_services(processes, tmp_path, request, language):
    bare = [sys.executable, EXAMPLES / "bare_client.py"]
    command = bare if language == "python" else request.getfixturevalue("cpp_client")
    server, learner = free_endpoint(), free_endpoint()
    services = [
        processes.start("serve", "run", "--listen", server, "--learner", learner),
        processes.start("learn", "run", "--listen", learner, "--warmup-steps", 20),
    ]
    subprocess.run([*command, server, "3"], check=True, timeout=120)
    for service in services:
        service.interrupt()
    final = status(tmp_path / "run")
    assert (final["stored_steps"], final["episodes"], final["refused_messages"]) == (75, 3, 0)
    assert final["updates"] > 0
