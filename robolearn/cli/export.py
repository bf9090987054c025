from __future__ import annotations

from robolearn.cli.flags import Parser
from robolearn.core.files import output_path
from robolearn.data.checkpoint import Checkpoint
from robolearn.data.ref import REF_HELP, resolve
from robolearn.nets.export import SUFFIX, export


def main(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("ref", metavar="REF", help=REF_HELP)
    parser.add_argument("--output", required=True, metavar="FILE.onnx", help="The file to write.")
    parsed = parser.parse_args(arguments)
    path, output = resolve(parsed.ref), output_path(parsed.output, SUFFIX)
    export(Checkpoint.load(path), str(path), output)
    print(f"wrote {output}")
