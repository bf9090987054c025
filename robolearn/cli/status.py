from __future__ import annotations

import json

from robolearn.cli.flags import Parser
from robolearn.data.run import Run
from robolearn.data.status import Status, read_status


def main(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("directory", metavar="RUN", help="The run directory.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parsed = parser.parse_args(arguments)
    status = read_status(Run(parsed.directory).require())
    print(json.dumps(status) if parsed.json else summary(status))


def summary(status: Status) -> str:
    running, latency = status["running"], status["latency_ms"]
    rows = [
        ("state", "running" if running else "not running"),
        ("steps", f"{status['steps']:,}, of which {status['stored_steps']:,} are stored"),
        ("updates", f"{status['updates']:,}"),
        ("missed deadlines", f"{status['missed_deadlines']:,}"),
        ("policy", f"version {status['policy_version']}"),
        ("checkpoint", status["checkpoint"] or "none"),
    ]
    if status["pinned"]:
        rows.append(("pinned", status["policy"]))
    if status["mean_return"] is not None:
        rows.append(("return", f"{status['mean_return']:.1f} over the last episodes, up to ten"))
    if status["lag"] is not None:
        dropped = f"{status['dropped_share']:.1%} of steps dropped"
        rows.append(("policy lag", f"{status['lag']:.1f} updates, with {dropped}"))
    if latency:
        rows.append(("latency", f"{latency['median']} ms median, {latency['p99']} ms p99"))
    if running and status["waiting_for"]:
        rows.append(("waiting for", status["waiting_for"]))
    rows += [("robot", f"{robot['name']}: {robot['state']}") for robot in status["robots"]]
    return "\n".join(f"{name:18}{value}" for name, value in rows)
