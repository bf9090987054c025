from __future__ import annotations

from robolearn.cli.flags import Parser
from robolearn.cluster.tune import tune
from robolearn.core.settings import plain_key, read_assignments
from robolearn.data.run import Run


def main(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("directory", metavar="RUN", help="The learner's run directory.")
    parser.add_argument(
        "changes",
        nargs="+",
        metavar="KEY=VALUE",
        help="Such as actor_rate=1e-4, freeze_critic=true or updates_per_step=0.5.",
    )
    parsed = parser.parse_args(arguments)
    changes = {plain_key(key): value for key, value in read_assignments(parsed.changes).items()}
    print(tune(Run(parsed.directory), changes))
