"""Rewrites the reference at the end of docs/configuration.md from the settings models."""

from __future__ import annotations

from pathlib import Path

from pydantic.fields import FieldInfo

from robolearn.algos.recipe import read_preset
from robolearn.algos.sac_rad import SacRadConfig
from robolearn.cli.demo import DemoSettings
from robolearn.cli.evaluate import EvalSettings
from robolearn.cli.flags import show
from robolearn.cluster.train import TrainSettings
from robolearn.core.settings import flag
from robolearn.learn.settings import LearnSettings
from robolearn.robot.settings import RobotSettings
from robolearn.serve.settings import ServeSettings

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
MARK = "<!-- `make docs` writes the rest of this page. -->\n"
COMMANDS = {
    "train": TrainSettings,
    "robot": RobotSettings,
    "serve": ServeSettings,
    "learn": LearnSettings,
    "eval": EvalSettings,
    "demo": DemoSettings,
}


def default(field: FieldInfo) -> str:
    return (
        "required" if field.is_required() else "" if field.default is None else show(field.default)
    )


def page() -> str:
    takers: dict[tuple[str, str, str | None], list[str]] = {}
    for command, model in COMMANDS.items():
        for key, field in model.model_fields.items():
            takers.setdefault((flag(key), default(field), field.description), []).append(command)
    lines = ["", "## Services", "", "| Flag | Commands | Default | Meaning |", "|---|---|---|---|"]
    for (name, value, about), commands in takers.items():
        lines.append(f"| `{name}` | {', '.join(commands)} | {value} | {about} |")
    lines += ["", "## SAC-RAD", "", "`train` and `learn` take these.", ""]
    lines += ["| Flag | Default | `paper` | Meaning |", "|---|---|---|---|"]
    paper = read_preset("paper", "sac-rad")
    for key, field in SacRadConfig.model_fields.items():
        lines.append(
            f"| `{flag(key)}` | {default(field)} | {show(paper[key])} | {field.description} |"
        )
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
