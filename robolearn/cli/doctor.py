from __future__ import annotations

from robolearn.cli.findings import report
from robolearn.cli.flags import Parser
from robolearn.cluster.train import TrainSettings
from robolearn.core.files import output_path
from robolearn.setup.doctor import Doctor, DoctorSettings


def main(parser: Parser, arguments: list[str]) -> None:
    """It reads the config of `train`, whose `seconds` and other keys are not meant for it."""
    parser.add_json()
    parser.add_settings(DoctorSettings)
    parsed = parser.parse_args(arguments)
    values = parser.values(parsed)
    mine = DoctorSettings.pick(values) | {"seconds": getattr(parsed, "seconds", 3)}
    settings = DoctorSettings.parse(mine)
    if settings.picture:
        output_path(settings.picture, ".png")
    doctor = Doctor(settings, TrainSettings.others(DoctorSettings.others(values)))
    report(doctor.findings(), parsed.json, doctor.figures)
