"""One config file serves every command."""

import re
import subprocess
import sys

import pytest
from settings_reference import PAGE, command_fields

from robolearn.cli.config import ConfigFile
from robolearn.cli.flags import Parser
from robolearn.cluster.train import TrainSettings
from robolearn.core.errors import InputError

ROBOT = 'robot = "sim-reach"\npace = "lockstep"\n'
TRAINING = ROBOT + "seconds = 600\nsteps = 900\nseed = 3\nimage_size = 32\ncrop = 0\nn_step = 2\n"
FIELDS = command_fields()


@pytest.fixture
def config(tmp_path):
    def write(text):
        (path := tmp_path / "robot.toml").write_text(text)
        return path

    return write


@pytest.fixture
def part(config):
    def read(command, text, **flags):
        return ConfigFile(config(text), command).values(FIELDS[command], flags, False)

    return read


@pytest.fixture
def train_values(config):
    def read(text, *flags):
        arguments = ["--config", str(config(text)), *flags]
        return Parser("train").parse_with_algorithm(TrainSettings, arguments)[1]

    return read


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        ("eval", "robot pace"),
        ("robot", "robot pace seconds steps seed"),
        ("serve", "seed"),
        ("doctor", "robot pace"),
        ("sweep", "robot pace seconds steps"),
        ("bench skill", "robot pace"),
        ("policy import", "robot pace"),
        ("reward", ""),
        ("demo", "seed"),
    ],
)
def test_each_command_takes_its_part_and_no_key_that_means_something_else(part, command, keys):
    assert list(part(command, TRAINING)) == keys.split()


def test_a_file_for_one_command_is_taken_whole(part):
    assert part("reward", "image_size = 32\nseed = 3") == {"image_size": 32, "seed": 3}
    assert part("eval", ROBOT + "seed = 3")["seed"] == 3
    assert part("serve", 'listen = "ipc://a"\nkeys = "k"') == {"listen": "ipc://a", "keys": "k"}
    assert "seconds" not in part("doctor", ROBOT + "seconds = 600")


def test_a_table_is_for_its_command_alone(part, train_values):
    text = TRAINING + "[command.eval]\nseed = 7\n[command.Bench-Skill]\nseconds = 5\n"
    assert part("eval", text)["seed"] == 7 and part("bench skill", text)["seconds"] == 5
    assert train_values(text).items() >= {"seed": 3, "seconds": 600, "n_step": 2}.items()
    assert train_values(text + "[command.train]\nn_step = 4")["n_step"] == 4


@pytest.mark.parametrize("line", ['listen = "ipc://a"', 'keys = "keys/learn"', "jpeg = 50"])
def test_a_service_does_not_guess_whose_a_shared_key_is(part, line):
    key = line.split()[0]
    with pytest.raises(InputError, match=rf"'{key}' is ambiguous.*\[command.serve\]"):
        part("serve", TRAINING + line)
    assert key in part("serve", TRAINING + line, **{key: "overridden"})
    assert key not in part("serve", f"{TRAINING}[command.learn]\n{line}")


def test_train_says_which_keys_it_leaves_to_other_commands(train_values, caplog):
    caplog.set_level("INFO")
    assert "episodes" not in train_values(TRAINING + "episodes = 5")
    assert "ignoring episodes" in caplog.text


def test_a_key_of_another_algorithm_is_refused(train_values):
    with pytest.raises(InputError, match="no setting 'n_step'"):
        train_values(TRAINING, "--algo", "ppo")


@pytest.mark.parametrize(
    "command",
    ["train run", "learn run", "eval run", "serve run", "robot", "calibrate", "doctor", "check"],
)
def test_every_command_refuses_a_misspelt_key(cli, config, monkeypatch, tmp_path, command):
    monkeypatch.chdir(tmp_path)
    code, _, errors = cli(*command.split(), "--config", config(TRAINING + "batchsize = 3"))
    assert code == 2 and "did you mean 'batch_size'" in errors


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[command.evl]\nseed = 1", "did you mean 'eval'"),
        ("[command.eval]\nepisods = 1", "did you mean 'episodes'"),
        ("[eval]\nseed = 1", r"Name it \[command.eval\]"),
        ("command = 1", "not a table"),
        ("command.eval = 1", "stray 'command.eval'"),
    ],
)
def test_a_mistake_in_a_table_is_named(part, text, message):
    with pytest.raises(InputError, match=message):
        part("serve", ROBOT + text)


def test_a_users_algorithm_keeps_its_keys_but_hides_no_misspelt_limit(part):
    text = ROBOT + 'algo = "mine:Mine"\nbaseline_momentum = 0.9\n'
    assert list(part("eval", text)) == ["robot", "pace"]
    with pytest.raises(InputError, match="did you mean 'max_speed'"):
        part("eval", text + "max_sped = 1")


def test_a_users_algorithm_gets_a_key_that_another_command_has_too(
    train_values, tmp_path, monkeypatch
):
    (tmp_path / "scaled_ppo.py").write_text(
        "from robolearn.algos.registry import find_algorithm\n"
        "class Scaled(find_algorithm('ppo')):\n"
        "    class Config(find_algorithm('ppo').Config):\n"
        "        scale: float = 1.0\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    text = ROBOT + 'algo = "scaled_ppo:Scaled"\nscale = 2\n'
    assert train_values(text)["scale"] == 2
    with pytest.raises(InputError, match="no setting 'baseline_momentum'"):
        train_values(text + "baseline_momentum = 0.9")


def test_the_documented_file_serves_train_and_eval(part, train_values):
    [text] = re.findall(r"```toml\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert train_values(text)["batch_size"] == 128 and part("eval", text)["episodes"] == 20


def test_the_robots_side_reads_algorithm_settings_without_torch(config, tmp_path):
    """Each command reads the file, and is then stopped by a value that it checks afterwards."""
    script = (
        "import sys; from robolearn.cli.main import main\n"
        "import robolearn.cli.train, robolearn.cli.control, robolearn.cli.policy\n"
        "for command in ('serve run', 'robot', 'eval run', 'record run'):\n"
        "    main([*command.split(), '--config', sys.argv[1], '--seed', '-1'])\n"
        "sys.exit('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, config(TRAINING)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0 and result.stderr.count("'seed' cannot be") == 4, result.stderr
