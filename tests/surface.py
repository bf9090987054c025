"""All that users' programs can depend on, one line each. `make surface` adds what is new."""

import contextlib
import inspect
import io
import re
import tempfile
from pathlib import Path

import robolearn
from robolearn import kit
from robolearn.algos.registry import BUILT_IN, find_algorithm
from robolearn.cli.main import COMMANDS, main
from robolearn.cluster.placement import Placement, RaySettings
from robolearn.data.policy_store import STORE_VARIABLE
from robolearn.data.run import Run
from robolearn.data.status import read_status
from robolearn.robot import driver
from robolearn.telemetry.dashboard.prometheus import exposition
from robolearn.wire.endpoint import RUNTIME_VARIABLE
from robolearn.wire.v1 import control_pb2, learner_pb2, robot_pb2

FILE = Path(__file__).parent / "golden" / "surface.txt"
VERBS = {
    "policy": "load pin rollback follow save import list show rename describe remove",
    "data": "list drop restore check import export",
    "bench": "update latency skill",
    "emulate": "so101 set",
}


def python():
    for module in (robolearn, kit):
        for name in module.__all__:
            thing = getattr(module, name)
            yield f"python {module.__name__}.{name}"
            with contextlib.suppress(ValueError):  # an exception's is built in
                for place, parameter in enumerate(inspect.signature(thing).parameters):
                    yield f"python {module.__name__}.{name} argument {place} {parameter}"
    for name in vars(robolearn.Robot).keys() | robolearn.Robot.__annotations__.keys():
        if not name.startswith("_"):
            yield f"python robolearn.Robot.{name}"


def flags():
    algorithms = {
        name: {key.replace("_", "-") for key in find_algorithm(name).Config.model_fields}
        for name in BUILT_IN
    }
    for name, keys in algorithms.items():
        yield from (f"algorithm {name} --{key}" for key in keys)
    yield from (f"robot {name}" for name in driver.BUILT_IN)
    for command in (c for c in COMMANDS if " " not in c):
        for verb in VERBS.get(command, "").split() or [""]:
            words = f"{command} {verb}".split()
            with (
                contextlib.redirect_stdout(io.StringIO()) as shown,
                contextlib.suppress(SystemExit),
            ):
                main([*words, "--help", "all"])
            found = set(re.findall(r"(?m)^  (?:-h, )?--([\w-]+)", shown.getvalue()))
            if "algo" in found:
                found -= algorithms["sac-rad"]
            yield " ".join(["command", *words])
            yield from (" ".join(["command", *words, f"--{key}"]) for key in found - {"help"})


def wire():
    for module in (robot_pb2, learner_pb2, control_pb2):
        for message in module.DESCRIPTOR.message_types_by_name.values():
            for field in message.fields:
                kind = field.message_type.name if field.message_type else f"type {field.type}"
                yield f"wire {field.full_name} {field.number} {kind}"
        owners = (module.DESCRIPTOR, *module.DESCRIPTOR.message_types_by_name.values())
        for enum in (enum for owner in owners for enum in owner.enum_types_by_name.values()):
            yield from (f"wire {enum.full_name}.{v.name} {v.number}" for v in enum.values)


def files_and_variables():
    yield from (f"topology [ray] {key}" for key in RaySettings.model_fields)
    yield from (f"topology on Ray {key}" for key in Placement.model_fields)
    presets = Path(robolearn.__file__).parent.glob("presets/*.toml")
    yield from (f"preset {path.stem}" for path in presets)
    yield from (f"variable {name}" for name in (STORE_VARIABLE, RUNTIME_VARIABLE))


def reports():
    with tempfile.TemporaryDirectory() as folder:
        status = read_status(Run(folder))
    yield from (f"status {key}" for key in status)
    unknown = ("policy_age", "mean_return", "unassisted_success")  # and so left out of the metrics
    metrics = exposition(status | dict.fromkeys(unknown, 0)).decode()
    yield from (f"metric {name}" for name in re.findall(r"# TYPE (.*)", metrics))


def surface():
    return {*python(), *flags(), *wire(), *files_and_variables(), *reports()}


def promised():
    return set(FILE.read_text().splitlines()) if FILE.exists() else set()


if __name__ == "__main__":
    FILE.write_text("".join(f"{line}\n" for line in sorted(surface() | promised())))
