"""Rewrites the reference at the end of docs/configuration.md from the settings models."""

from __future__ import annotations

from pathlib import Path

from pydantic.fields import FieldInfo

from robolearn.algos.registry import BUILT_IN, find_algorithm, read_preset
from robolearn.cli.flags import show
from robolearn.cli.monitor import WatchSettings
from robolearn.cli.train import DemoSettings
from robolearn.cluster.sweep import SweepSettings
from robolearn.cluster.train import TrainSettings
from robolearn.core.settings import LIVE, flag
from robolearn.learn.settings import LearnSettings
from robolearn.robot.eval_settings import EvalSettings
from robolearn.robot.settings import RobotSettings
from robolearn.serve.settings import ServeSettings
from robolearn.tools.datasets.fields import MappingSettings
from robolearn.tools.record import RecordSettings
from robolearn.tools.reward_classifier import FitSettings

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
MARK = "<!-- `make docs` writes the rest of this page. -->\n"
COMMANDS = {
    "train": TrainSettings,
    "robot": RobotSettings,
    "serve": ServeSettings,
    "learn": LearnSettings,
    "eval": EvalSettings,
    "demo": DemoSettings,
    "record": RecordSettings,
    "watch": WatchSettings,
    "sweep": SweepSettings,
    "reward fit": FitSettings,
    "data import": MappingSettings,
}


def default(field: FieldInfo) -> str:
    return (
        "required" if field.is_required() else "" if field.default is None else show(field.default)
    )


def table(title: str, about: str, heads: list[str], rows: list[list[str]]) -> str:
    lines = (f"| {' | '.join(row)} |" for row in [heads, ["---"] * len(heads), *rows])
    return f"\n## {title}\n\n{about}\n\n" + "\n".join(lines) + "\n"


def services() -> str:
    takers: dict[tuple[str, str, str], list[str]] = {}
    for command, model in COMMANDS.items():
        for key, field in model.model_fields.items():
            row = (f"`{flag(key)}`", default(field), field.description or "")
            takers.setdefault(row, []).append(command)
    rows = [[name, ", ".join(who), value, about] for (name, value, about), who in takers.items()]
    about = "`policy import` and `data import` take the robot's too, and `sweep` takes `train`'s."
    return table("Services", about, ["Flag", "Commands", "Default", "Meaning"], rows)


def algorithms() -> str:
    takers: dict[str, dict[str, FieldInfo]] = {}
    for name in BUILT_IN:
        for key, field in find_algorithm(name).Config.model_fields.items():
            takers.setdefault(key, {})[name] = field
    paper, rows = read_preset("paper", "sac-rad"), []
    for key, fields in takers.items():
        groups: dict[str, list[str]] = {}
        for name, field in fields.items():
            groups.setdefault(default(field), []).append(name)
        usual, *others = sorted(groups, key=lambda value: -len(groups[value]))
        defaults = "; ".join([usual, *(f"{v} for {', '.join(groups[v])}" for v in others)])
        who = "all" if len(fields) == len(BUILT_IN) else ", ".join(fields)
        name = f"`{flag(key)}`{' ↻' * (LIVE in field.metadata)}"
        rows.append([name, who, defaults, show(paper.get(key, "")), field.description or ""])
    about = "`train` and `learn` take these. `robolearn set` can change those marked ↻."
    return table("Algorithms", about, ["Flag", "For", "Default", "`paper`", "Meaning"], rows)


def page() -> str:
    return PAGE.read_text().partition(MARK)[0] + MARK + services() + algorithms()


if __name__ == "__main__":
    PAGE.write_text(page())
