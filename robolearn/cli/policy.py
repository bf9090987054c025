"""The commands `policy`, for a running server and for the policy store, and `export`."""

from __future__ import annotations

import json
import sys
from contextlib import closing, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from robolearn.cli.flags import Parser, table
from robolearn.core.errors import InputError
from robolearn.core.files import output_path
from robolearn.core.spec import Box, Spec
from robolearn.data.checkpoint import SUFFIX, Checkpoint, read_manifest
from robolearn.data.policy_store import REF_HELP, PolicyStore, resolve
from robolearn.data.run import Run
from robolearn.policy.export import export
from robolearn.policy.loading import build_policy, with_graph
from robolearn.robot.driver import Driver
from robolearn.robot.settings import DriverSettings
from robolearn.wire import control

_SECONDS_TO_LOAD = 60.0
_OPERANDS = {
    "REF": REF_HELP,
    "NAME": "The policy's name in the store.",
    "NEW_NAME": "What to call it from now on.",
    "TEXT": "Its new description.",
}


def server_command(parser: Parser, arguments: list[str]) -> None:
    verb = parser.command.removeprefix("policy ")
    parser.add_argument("directory", metavar="RUN", help="The server's run directory.")
    parsed = _parse(parser, arguments, "REF") if verb == "load" else _parse(parser, arguments)
    run = Run(parsed.directory).require()
    path = str(resolve(parsed.ref)) if verb == "load" else ""
    if run.lock("serve").holder() is None:
        raise InputError(
            f"No policy server is running in {run}", "Start one with `robolearn train` or `serve`"
        )
    print(control.ask_one(control.server_socket(run.id), verb, path, _SECONDS_TO_LOAD))


class Ur5ImportSettings(DriverSettings):
    crop: Annotated[float, Field(ge=0, le=0.25)] = 0.01
    """The rad_offset that the network was trained with."""
    bgr: bool = False
    """The network was trained on OpenCV's blue, green and red, and the robot gives RGB."""


def _parse(parser: Parser, arguments: list[str], *operands: str) -> Any:
    for operand in operands:
        parser.add_argument(operand.lower(), metavar=operand, help=_OPERANDS[operand])
    return parser.parse_args(arguments)


def save_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("--description", default="", help="What to remember it by.")
    parsed = _parse(parser, arguments, "REF", "NAME")
    path = resolve(parsed.ref)
    _store(parsed.name, Checkpoint.load(path).policy_alone(), path, parsed.description)


def import_command(parser: Parser, arguments: list[str]) -> None:
    about = "A checkpoint, or ur5_async_rl's actor_STEP.pt and critic_STEP.pt."
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE", help=about)
    parser.add_argument("--description", default="", help="What to remember it by.")
    parser.add_settings(Ur5ImportSettings)
    parsed = _parse(parser, arguments, "NAME")
    if [path.suffix.lower() for path in parsed.files] == [SUFFIX]:
        policy = Checkpoint.load(parsed.files[0]).policy_alone()
    else:
        from robolearn.nets.ur5_import import convert

        settings = Ur5ImportSettings.parse(parser.values(parsed))
        with redirect_stdout(sys.stderr), closing(Driver.open(settings)) as robot:
            policy = convert(parsed.files, robot.spec, settings.crop, settings.bgr)
    _store(parsed.name, policy, parsed.files[0].absolute(), parsed.description)


def _store(name: str, policy: Checkpoint, source: Path, description: str) -> None:
    if broken := policy.non_finite():
        raise InputError(f"{source} holds NaN or infinity in '{broken}'", "Use an earlier one")
    policy = with_graph(policy, str(source))
    if "policy" in policy.graphs:  # one with no graph is checked once its code is named
        build_policy(policy, str(source))
    PolicyStore().save(name, policy, str(source), description)
    print(f"saved as {name}")


def list_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_json()
    parsed, store, entries = _parse(parser, arguments), PolicyStore(), []
    for name in store.names():
        try:
            entries.append(_details(store, name))
        except InputError as error:  # a damaged one must not hide the others
            print(f"{name}: {error}", file=sys.stderr)
    rows = [
        (e["name"], e["algorithm"], f"{e['steps']:>10,} steps", e["saved"][:10], e["description"])
        for e in entries
    ]
    empty = f"{store.folder} holds no policies; add one with `robolearn policy save`"
    print(json.dumps(entries) if parsed.json else table(rows) or empty)


def show_command(parser: Parser, arguments: list[str]) -> None:
    parser.add_json()
    parsed = _parse(parser, arguments, "NAME")
    details = _details(PolicyStore(), parsed.name)
    in_words = details | _spec_in_words(read_manifest(Path(details["path"])).spec)
    rows = ((key.replace("_", " "), value) for key, value in in_words.items())
    print(json.dumps(details) if parsed.json else table(rows))


def _details(store: PolicyStore, name: str) -> dict[str, Any]:
    path = store.path(name)
    manifest = read_manifest(path)
    return asdict(store.label(name)) | {
        "algorithm": manifest.algorithm,
        "steps": manifest.steps,
        "training_return": manifest.score,
        "observations": {key: space.shape for key, space in manifest.spec.observations.items()},
        "action": manifest.spec.to_json()["action"],
        "period": manifest.spec.period,
        "path": str(path),
    }


def _spec_in_words(spec: Spec) -> dict[str, str]:
    seen = (f"{name} {'x'.join(map(str, each.shape))}" for name, each in spec.observations.items())
    if isinstance(space := spec.action, Box):
        ranges = zip(space.low, space.high, strict=True)
        parts = [f"{low:g} to {high:g} {space.units}".rstrip() for low, high in ranges]
    else:
        parts = [f"one of {count}" for count in space.counts]
    if space.names:
        parts = [f"{name} {part}" for name, part in zip(space.names, parts, strict=True)]
    period = f"{spec.period:g} s"
    return {"observations": ", ".join(seen), "action": ", ".join(parts), "period": period}


def rename_command(parser: Parser, arguments: list[str]) -> None:
    parsed = _parse(parser, arguments, "NAME", "NEW_NAME")
    PolicyStore().rename(parsed.name, parsed.new_name)
    print(f"renamed {parsed.name} to {parsed.new_name}")


def describe_command(parser: Parser, arguments: list[str]) -> None:
    parsed = _parse(parser, arguments, "NAME", "TEXT")
    PolicyStore().describe(parsed.name, parsed.text)
    print(f"described {parsed.name}")


def remove_command(parser: Parser, arguments: list[str]) -> None:
    parsed = _parse(parser, arguments, "NAME")
    PolicyStore().remove(parsed.name)
    print(f"removed {parsed.name}")


def export_command(parser: Parser, arguments: list[str]) -> None:
    about = "The .onnx file to write, or a .safetensors file for the policy as a checkpoint."
    parser.add_argument("--output", required=True, metavar="FILE", help=about)
    parsed = _parse(parser, arguments, "REF")
    path, output = resolve(parsed.ref), output_path(parsed.output, ".onnx", SUFFIX)
    export(Checkpoint.load(path), str(path), output)
    print(f"wrote {output}")
