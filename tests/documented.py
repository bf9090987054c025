"""Checks documented commands and settings against the real parser and models, without a run."""

import argparse
import importlib
import pkgutil
import re
import shutil
from contextlib import chdir, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from pydantic import ValidationError
from support import GOLDEN, ROOT, status

import robolearn
from robolearn.cli.main import main
from robolearn.core.settings import Settings, plain_key
from robolearn.telemetry.dashboard.views import exposition

PLACEHOLDER = re.compile(r"[A-Z_]+(\.\w+|\.\.\.)?")  # such as RUN, RUN... or FILE.onnx
_LAST = "--end-of-the-command"  # no command takes it, so none can start
_parse_known_args = argparse.ArgumentParser.parse_known_args


class _Parsed(BaseException):
    """Holds the parser that took the whole command, and the values that it found."""


def parse(words, complete=True):
    """Check a command's words, and return all the flags that the command takes.

    A command that is not `complete` is one that a sentence mentions, perhaps without its operands.
    """

    def relax(parser, *arguments, **options):
        for action in parser._actions:
            action.required &= complete
        return _parse_known_args(parser, *arguments, **options)

    def intercept(parser, *arguments, **options):
        values, unknown = parser.parse_known_args(*arguments, **options)
        if unknown == [_LAST]:
            raise _Parsed(parser, vars(values))
        assert not unknown, f"`robolearn {' '.join(words)}` does not take {unknown}"
        return values

    with (
        TemporaryDirectory() as folder,
        chdir(folder),
        patch.object(argparse.ArgumentParser, "parse_args", intercept),
        patch.object(argparse.ArgumentParser, "parse_known_args", relax),
    ):
        try:
            main([*_with_files(words), _LAST])
        except _Parsed as parsed:
            parser, values = parsed.args
        else:
            raise AssertionError(f"`robolearn {' '.join(words)}` is refused")
    for key in (plain_key(word) for word in words if word.startswith("--")):
        value = values.get(key)
        parts = value if isinstance(value, list) else [value]
        if _models(key) and all(isinstance(p, str) and not PLACEHOLDER.search(p) for p in parts):
            check_setting(key, value)
    return set(parser._option_string_actions)


def check_setting(key, value):
    """Fail unless some command's settings take this value for this key."""
    errors = []
    for model in _models(key):
        try:
            model.model_validate({key: value})
        except ValidationError as error:
            if mine := [each["msg"] for each in error.errors() if each["loc"][:1] == (key,)]:
                errors += mine
                continue
        return
    raise AssertionError(f"{key} = {value!r}: {errors[0] if errors else 'no such setting'}")


def metric_names(folder):
    known = {"policy_age": 0, "mean_return": 0, "unassisted_success": 0}  # or they are left out
    return set(re.findall(r"# TYPE (\w+)", exposition(status(folder) | known).decode()))


def _with_files(words):
    """Make the files that a command reads before it has parsed all its flags, and name those."""
    words = list(words)
    if "--config" in words[:-1]:
        config = Path(Path(words[at := words.index("--config") + 1]).name)
        words[at], example = str(config), ROOT / "examples" / config
        config.write_text(example.read_text() if example.exists() else 'robot = "so101"')
    if "--resume" in words[2:]:
        words[1] = str(shutil.copytree(GOLDEN / "run-1", "resumed"))
    return words


def _models(key):
    return [model for model in _all_models() if key in model.model_fields]


@cache
def _all_models():
    for module in pkgutil.walk_packages(robolearn.__path__, "robolearn."):
        if not module.name.endswith("__main__"):
            with suppress(ModuleNotFoundError):  # of an extra that is not installed
                importlib.import_module(module.name)
    models = [Settings]
    for model in models:
        models += model.__subclasses__()
    return [model for model in set(models) if model.__module__.startswith("robolearn.")]
