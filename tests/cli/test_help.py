"""The help fits a screen, and every flag can be found in it."""

import re
import shlex
from collections import Counter

import pytest
from settings_reference import algorithm_fields, command_fields

from robolearn.cli.commands import ALGORITHM_KEYS, COMMANDS, GROUP_OF, GROUPS
from robolearn.cli.flags import Parser
from robolearn.core.settings import flag


@pytest.fixture
def help_of(cli, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def show(command, *arguments):
        with pytest.raises(SystemExit) as ended:
            cli(*command.split(), "--help", *arguments)
        assert ended.value.code == 0
        return capsys.readouterr().out

    return show


def flags_in(text):
    return re.findall(r"(?m)^  (--[\w-]+)", text)


def fits_a_screen(text):
    return len(text.splitlines()) <= 30 and max(map(len, text.splitlines())) <= 80


def test_the_overview_fits_a_screen_and_lists_every_command(cli):
    code, text, _ = cli("--help")
    assert code == 0 and fits_a_screen(text), text
    listed = ", ".join(re.findall(r"(?m)^  (\S.*?)  ", text)).split(", ")
    assert sorted(listed) == sorted(name for name in COMMANDS if " " not in name)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_short_help_fits_a_screen(help_of, command):
    text = help_of(command)
    assert fits_a_screen(text) and len(flags_in(text)) <= 12, text
    assert f"example:\n  robolearn {command}" in text
    assert set(map(flag, (COMMANDS[command].main_settings or "").split())) <= set(flags_in(text))


@pytest.mark.parametrize("command", COMMANDS)
def test_the_example_is_accepted(cli, monkeypatch, command):
    class Accepted(Exception):
        pass

    def parse_and_stop(self, arguments):
        assert not self.parse_known_args(arguments)[1]
        raise Accepted

    def add_and_parse(self, model, arguments, *_):
        self.add_settings(model)
        self.parse_args(arguments)

    monkeypatch.setattr(Parser, "parse_args", parse_and_stop)
    monkeypatch.setattr(Parser, "parse_algorithm_flags", add_and_parse)
    with pytest.raises(Accepted):
        cli(*command.split(), *shlex.split(COMMANDS[command].example))


def test_every_setting_is_in_exactly_one_group():
    of_algorithms = {key for fields in algorithm_fields().values() for key in fields}
    of_commands = {key for fields in command_fields().values() for key in fields}
    listed = Counter(key for group in GROUPS.values() for key in group.keys.split())
    assert listed == Counter(of_algorithms | of_commands), "update robolearn/cli/commands.py"
    assert of_algorithms - of_commands <= ALGORITHM_KEYS <= of_algorithms


def test_help_all_shows_every_setting_once(help_of):
    for command, fields in command_fields().items():
        shown = flags_in(help_of(command, "all"))
        assert set(map(flag, fields)) <= set(shown) and len(shown) == len(set(shown)), command
        listed = (COMMANDS[command].groups or "").split()
        assert set(listed) <= {GROUP_OF[key] for key in fields}, command


def test_the_listed_groups_hold_all_the_flags(help_of):
    groups = re.findall(r"[\w-]+", help_of("train").rpartition("one of:")[2])
    shown = [name for group in groups for name in flags_in(help_of("train", group))]
    assert ["--config", *shown] == flags_in(help_of("train", "all"))
    cameras = flags_in(help_of("train", "Cameras"))
    assert "--camera-size" in cameras and "--batch-size" not in cameras


def test_the_help_follows_the_algorithm(help_of):
    assert "--ratio-clip" in help_of("train", "algorithm", "--algo", "ppo")
    assert "--ratio-clip" not in help_of("train", "algorithm")


def test_a_misspelt_group_gets_the_nearest(cli):
    code, _, errors = cli("eval", "--help", "camera")
    assert code == 2 and "did you mean 'cameras'" in errors


def test_a_missing_or_unknown_verb_is_bad_input(cli):
    assert cli("policy")[0] == 2
    code, _, errors = cli("data", "lst", "run")
    assert code == 2 and "list" in errors
