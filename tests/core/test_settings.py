import pytest

from robolearn.cli.flags import Parser
from robolearn.cluster.train import TrainSettings
from robolearn.core.errors import InputError
from robolearn.learn.settings import LearnSettings

CLEAN = 'robot = "gym:Pendulum-v1"\nseed = 3\npace = "lockstep"\nactor_rate = 3e-4\nmax_speed = 2\n'
EXPECTED = {
    "robot": "gym:Pendulum-v1",
    "seed": 3,
    "pace": "lockstep",
    "actor_rate": 0.0003,
    "max_speed": [2.0],
}


@pytest.fixture
def parse(tmp_path):
    def values(text, *flags):
        (path := tmp_path / "my settings.TOML").write_bytes(
            text if isinstance(text, bytes) else text.encode()
        )
        arguments = [*flags, "--config", str(path), "run"]
        parser = Parser("train")
        parser.add_argument("directory")
        return parser.parse_with_algorithm(TrainSettings, arguments)[1]

    return values


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        CLEAN.strip(),
        CLEAN.replace("\n", " \t# größer\n\n"),
        CLEAN.replace("seed", "Seed").replace("lockstep", "LockStep"),
        CLEAN.replace("actor_rate", "actor-rate"),
        CLEAN.replace("3\n", '"3"\n'),
    ],
)
def test_a_file_as_people_save_it(parse, text):
    assert parse(text) == EXPECTED


def test_flags_win_and_mirror_the_keys(parse):
    flags = ["--seed", "4", "--strides", "2", "1", "--no-whiten", "--actor-rate=0.1"]
    changed = {"seed": 4, "strides": [2, 1], "whiten": False, "actor_rate": 0.1}
    assert parse(CLEAN, *flags) == EXPECTED | changed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("batchsize = 3", "no setting 'batchsize'.*did you mean 'batch_size'"),
        ("sead = 3", "did you mean 'seed'"),
        ("steps = true", "'steps' cannot be True"),
        ("steps = 1.5", "'steps' cannot be 1.5"),
        ("period = nan", "'period' cannot be nan"),
        ("discount = 2", "'discount' cannot be 2.*--discount"),
        ('device = "tpu"', "'auto', 'cpu', 'cuda' or 'mps'"),
        ('preset = "papr"', "did you mean 'paper'"),
        ('algo = "sac"', "no algorithm named 'sac'.*sac-rad"),
        ("SEED = 4", "sets 'seed' twice"),
        ("algo = sac-rad", "not valid TOML.*line 6"),
        ("#" * 2**20, "1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named(parse, line, message):
    with pytest.raises(InputError, match=message):
        parse(CLEAN + line)


def test_an_unknown_flag_gets_the_nearest(parse):
    with pytest.raises(InputError, match="did you mean '--batch-size'"):
        parse(CLEAN, "--batchsize=3")


def test_a_built_in_algorithm_is_known_in_any_case():
    assert LearnSettings.parse({"algo": "DDPG"}).algo == "ddpg"
