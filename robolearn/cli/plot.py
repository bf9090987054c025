from __future__ import annotations

from contextlib import closing
from pathlib import Path

import numpy as np

from robolearn.cli.flags import Parser
from robolearn.core.errors import InputError
from robolearn.core.files import output_path
from robolearn.core.plugins import suggestion
from robolearn.data.run import Run
from robolearn.telemetry.events import Event, Tail, curves
from robolearn.telemetry.pictures import draw_curves
from robolearn.telemetry.tensorboard import TensorBoard


def main(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("directories", nargs="+", metavar="RUN", help="The runs to compare.")
    parser.add_argument(
        "--metric",
        default="return",
        help="return (the default), evaluation, or a figure of the updates, such as entropy.",
    )
    parser.add_argument("--against", choices=["steps", "seconds"], default="steps")
    parser.add_argument("--goal", type=float, metavar="X", help="Draw a line at this level.")
    parser.add_argument(
        "--output", type=Path, default="curves.png", metavar="FILE", help="Default: curves.png."
    )
    parser.add_argument(
        "--tensorboard", action="store_true", help="Write RUN/tensorboard, and no picture."
    )
    parsed = parser.parse_args(arguments)
    runs = {name: Run(name).require() for name in parsed.directories}
    if parsed.tensorboard:
        for run in runs.values():
            with closing(TensorBoard(run.events, run.images, run.tensorboard)):
                print(f"wrote {run.tensorboard}")
        return
    output_path(parsed.output, ".png")
    points = {name: _points(run, parsed.metric) for name, run in runs.items()}
    draw_curves(parsed.output, parsed.metric, points, parsed.goal, parsed.against, parsed.metric)
    print(f"wrote {parsed.output}")


def _points(run: Run, metric: str) -> list[Event]:
    events = Tail(run.events).events()
    points = [{"steps": event["steps"], **found} for event in events if (found := curves(event))]
    known = sorted({name for point in points for name in point} - {"steps"})
    if metric not in known:
        raise InputError(
            f"The run {run} has recorded no '{metric}'{suggestion(metric, known)}",
            f"Give --metric one of: {', '.join(known)}" if known else "Train it for longer",
        )
    # Only episodes tell the robot's time, which stands still between two sittings.
    episodes = [(e["steps"], e["seconds"]) for e in events if e["kind"] == "episode"]
    steps, seconds = np.array(sorted([(0, 0.0), *episodes])).T
    chosen = sorted((p for p in points if metric in p), key=lambda point: point["steps"])
    return [point | {"seconds": np.interp(point["steps"], steps, seconds)} for point in chosen]
