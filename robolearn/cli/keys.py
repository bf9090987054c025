from __future__ import annotations

import re
from pathlib import Path

from robolearn.cli.flags import Parser
from robolearn.core.errors import InputError
from robolearn.wire.keys import Keys


def main(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path("keys"), metavar="FOLDER")
    parser.add_argument("--add-robot", metavar="NAME", help="Add another robot to existing keys.")
    parsed = parser.parse_args(arguments)
    folder, name = parsed.folder, parsed.add_robot
    if name is None:
        learn = Keys.create(folder / "learn")
        serve = Keys.create(folder / "serve", upstream=learn)
        made = [learn, serve, Keys.create(folder / "robot", upstream=serve)]
    elif re.fullmatch(r"\w[\w-]*", name):
        made = [Keys.create(folder / name, upstream=Keys(folder / "serve"))]
    else:
        raise InputError(f"'{name}' cannot name a folder", "Use letters, digits, - and _")
    for keys in made:
        print(f"made {keys.folder}")
    print("Copy each folder to its service's machine only, and pass it there as --keys.")
    if name is not None:
        print(f"The server needs {folder / 'serve' / 'allowed' / name}.key too.")
