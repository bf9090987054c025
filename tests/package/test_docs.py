"""The docs and examples say what the product does."""

import ast
import inspect
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
import textwrap
import time
import tomllib
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import pytest
import settings_reference
from documented import PLACEHOLDER, check_setting, metric_names, parse
from support import ROOT, free_endpoint, status, wait_for

from robolearn.core.settings import plain_key
from robolearn.wire import control

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("**/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md"]  # which may name what is gone
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
SCRIPTS = ("callbacks.py", "bare_client.py")  # test_python.py and test_conformance.py run these
FOREIGN = re.compile("my_|main_|robolearn_")  # the reader's names, a dataset's, and metrics
CONFIGS = sorted([*ROOT.glob("launch/*.toml"), *ROOT.glob("examples/*.toml")])
PLACEMENT_KEYS = ("machine", "replicas", "resources")  # of a topology's tables
SERVICE_TABLES = ("robot", "serve", "learn", "eval", "ray")


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


def blocks(path, language):
    found = re.findall(rf"```{language}\n(.*?)```", path.read_text(), re.DOTALL)
    return [textwrap.dedent(block) for block in found]


def commands(path):
    """Yield the words of each `robolearn` command, and whether it is meant to be complete."""
    text = path.read_text()
    is_page = path.suffix == ".md"
    typed = ("".join(blocks(path, r"\w+")) if is_page else text).replace("\\\n", " ")
    lines = re.findall(r"(?m)^[#$ ]*(?:\w+=\S+ )*robolearn (.*)", typed)
    lines = lines if is_page else [line.partition("   ")[0] for line in lines]  # a remark follows
    mentions = re.findall(r"`robolearn\s([^`]*)`", text)
    for line in [*lines, *mentions]:
        line = re.sub(r" [&|>].*| --help| \.\.\.| …|[][](?=[^']*$)", "", f" {line}")
        words = shlex.split(line, comments=True)
        if words and not (words[0].startswith("-") or PLACEHOLDER.fullmatch(words[0])):
            yield words, line.strip() in lines


@each([*MANUAL, *EXAMPLES, *CONFIGS])
def test_every_command_is_parsed(path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    for words, complete in commands(path):
        parse(["1" if word in ("N", "N...") else word for word in words], complete)


@each([*MANUAL, *CONFIGS])
def test_every_config_has_real_settings(path):
    for text in blocks(path, "toml") if path.suffix == ".md" else [path.read_text()]:
        config = tomllib.loads(text)
        if "project" in config:  # a part of a pyproject.toml
            continue
        tables = [config, *config.pop("command", {}).values()]
        for name in SERVICE_TABLES:
            if isinstance(config.get(name), dict | list):
                tables += table if isinstance(table := config.pop(name), list) else [table]
        for key, value in (item for table in tables for item in table.items()):
            if key not in PLACEMENT_KEYS:
                check_setting(plain_key(key), value)


@each(MANUAL)
def test_every_python_block_is_imported_and_its_calls_fit(path, monkeypatch):
    """Imports and definitions are run. The rest may train or move a robot, so it is only read."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    names = {"__name__": "page"}
    for tree in map(ast.parse, blocks(path, "python")):
        for node in tree.body:
            is_readers_own = re.match(r"(from|import) my_", ast.unparse(node))
            is_definition = isinstance(node, ast.FunctionDef | ast.ClassDef)
            if is_definition or (
                isinstance(node, ast.Import | ast.ImportFrom) and not is_readers_own
            ):
                exec(compile(ast.Module([node], []), path.name, "exec"), names)
        for node in ast.walk(tree):
            if isinstance(node, ast.Call):
                check_call(node, names)


def check_call(call, names):
    name = ast.unparse(call.func)
    if not re.fullmatch(r"[\w.]+", name) or name.split(".")[0] not in names:
        return
    function = eval(name, names)
    if (getattr(function, "__module__", None) or "").startswith("robolearn"):
        keywords = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        bound = inspect.signature(function).bind_partial(*call.args, **keywords)
        for key, value in bound.arguments.get("settings", {}).items():
            if isinstance(value, ast.Constant):
                check_setting(key, value.value)


@each([path for path in EXAMPLES if path.name not in SCRIPTS])
def test_every_example_is_imported(path):
    names = runpy.run_path(str(path))
    assert any(getattr(value, "__module__", "") == names["__name__"] for value in names.values())


@each(MANUAL)
def test_every_name_and_flag_exists(path):
    """This covers the keys of a status and of an event, and the settings that a sentence names."""
    spans = re.findall(r"`([^`]+)`", re.sub(r"(?s)```.*?```", "", path.read_text()))
    names = {span for span in spans if re.fullmatch(r"[a-z]+(_[a-z]+)+|ROBOLEARN_\w+", span)}
    flags = {span.split()[0] for span in spans if re.match(r"--\w[\w-]*\w( |$)", span)}
    flags = {flag for flag in flags if plain_key(flag).removeprefix("no_") not in source_words()}
    assert not flags and not {name for name in names - source_words() if not FOREIGN.match(name)}


@cache
def source_words():
    patterns = ("robolearn/**/*.py", "proto/**/*.proto", "examples/*.py", "benchmarks/*.py")
    text = "".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    return set(re.findall(r"\w+", text)) | set(map(plain_key, re.findall(r"--[\w-]+", text)))


def test_every_metric_exists(tmp_path):
    text, named = "".join(path.read_text() for path in MANUAL), set()
    for choices, end in re.findall(r"`robolearn_(?!sha256)\{?([\w,]+)\}?(\w*)", text):
        named |= {f"robolearn_{choice}{end}" for choice in choices.split(",")}
    assert named and not named - metric_names(tmp_path)


def test_the_settings_reference_is_current():
    assert settings_reference.PAGE.read_text() == settings_reference.page(), "run `make docs`"


@each(PAGES)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["getting-started.md", "machines.md", "evaluation.md", "algorithms.md", "fleets.md"]
)
def test_the_commands_run_as_typed(tmp_path, name):
    """Except that installing has its own tests, runs are short, and the port is a free one."""
    endpoint = free_endpoint()
    more = {
        "demo": "--seconds 1",
        "serve": f"--listen {endpoint}",
        "robot": f"--server {endpoint} --seconds 1",
    }
    with typing(name, tmp_path, more | {"sweep": "--seeds 0"}) as shell:
        assert shell.wait(600) == 0


@pytest.mark.slow
def test_the_teaching_guide_runs_as_typed(processes, tmp_path):
    """With little of everything, and the scene on a free port."""
    port = free_endpoint().rpartition(":")[2]
    for name in ("push.toml", "scripted_push.py"):
        (tmp_path / name).write_text((ROOT / "examples" / name).read_text().replace("7544", port))
    emulate = re.search("robolearn (emulate .*)", (ROOT / "docs/teaching.md").read_text())[1]
    assert processes.start(*emulate.split(), "--camera-port", port).says("watch at")
    more = {
        "record demos": "--episodes 3",
        "record failures": "--episodes 1 --episode-steps 10",
        "data check": "|| [ $? = 1 ]",  # a busy machine skips ticks
        "reward": "--updates 20",
        "train": "--seconds 2",
        "eval": "--episodes 1 --episode-steps 5",
    }
    with typing("teaching.md", tmp_path, more) as shell:
        wait_for(lambda: press_a() or shell.poll() is not None, 600)
        assert shell.returncode == 0
    assert status(tmp_path / "run")["stored_steps"] > 0


def press_a():
    control.ask(control.robot_sockets(), "arm", "", 2)
    time.sleep(0.3)


@contextmanager
def typing(page, folder, more):
    """Yield a shell that runs a page's commands, with 300 steps for each run, and `more` flags."""
    typed = blocks(ROOT / "docs" / page, "sh")
    script = "".join(block for block in typed if "pip install" not in block).replace("\\\n", "")
    assert script
    script = re.sub(r"(--steps |@)\d+", r"\g<1>300", script)
    for command, flags in more.items():
        script = re.sub(rf"(?m)^(robolearn {command}\b.*?)( &)?$", rf"\1 {flags}\2", script)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shell = subprocess.Popen(
        ["bash", "-exc", script + "wait"],
        cwd=folder,
        env=os.environ | {"PATH": path},
        process_group=0,
    )
    try:
        yield shell
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)


@pytest.mark.slow
def test_the_example_robot_learns(processes, tmp_path):
    flags = ("--robot", "slider:Slider", "--pace", "lockstep", "--steps", 3000, "--seed", 0)
    processes.run("train", tmp_path / "run", *flags, folder=ROOT / "examples")
    assert status(tmp_path / "run")["mean_return"] > -30  # standing still earns about -70
