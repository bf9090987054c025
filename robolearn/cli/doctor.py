from __future__ import annotations

from pathlib import Path

from robolearn.cli.findings import report
from robolearn.cli.flags import Parser
from robolearn.cluster.train import TrainSettings
from robolearn.setup.doctor import Doctor, DoctorSettings
from robolearn.telemetry.pictures import check_png


def main(parser: Parser, arguments: list[str]) -> None:
    """It reads the config of `train`, whose `seconds` and other keys are not meant for it."""
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_settings(DoctorSettings)
    parsed = parser.parse_args(arguments)
    values = parser.values(parsed)
    mine = DoctorSettings.pick(values) | {"seconds": getattr(parsed, "seconds", 3)}
    settings = DoctorSettings.parse(mine)
    if settings.picture:
        check_png(Path(settings.picture))
    doctor = Doctor(settings, TrainSettings.others(DoctorSettings.others(values)))
    report(doctor.findings(), parsed.json, doctor.figures)
