"""Addresses as users type them, and the settings of a service that listens on one."""

from __future__ import annotations

import ipaddress
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from robolearn.core import platform
from robolearn.core.errors import InputError, SettingsError
from robolearn.core.settings import Settings

JpegQuality = Annotated[int, Field(ge=1, le=100)]


class ListenerSettings(Settings):
    keys: str | None = None
    """This service's folder of keys, from `robolearn keys`. All its TCP links then need keys."""
    insecure: bool = False
    """Do without keys beyond loopback and with other users, so that anyone can connect."""


DEFAULT_SERVER = platform.default_endpoint("serve", 7541)
DEFAULT_LEARNER = platform.default_endpoint("learn", 7542)
RUNTIME_VARIABLE = "ROBOLEARN_RUNTIME_DIR"

_TCP = re.compile(r"(?:tcp://)?(\*|\[[0-9a-f:.]+\]|[a-z0-9][a-z0-9_.-]*):([0-9]{1,5})")
_LONGEST_IPC_PATH = 103  # bytes; the smaller of Linux's and macOS's limits


@dataclass(frozen=True)
class Endpoint:
    """Either a TCP host and port, or the path of a local socket."""

    host: str = ""
    port: int = 0
    path: Path | None = None

    @classmethod
    def parse(cls, text: str) -> Endpoint:
        if text.startswith("ipc://") and text != "ipc://":
            return cls.local(Path(text.removeprefix("ipc://")))
        match = _TCP.fullmatch(text.strip().lower())
        if match is None or int(match[2]) > 65535:
            raise SettingsError(
                f"'{text}' is not an endpoint", "Write tcp://HOST:PORT or ipc://PATH"
            )
        return cls("127.0.0.1" if match[1] == "localhost" else match[1], int(match[2]))

    @classmethod
    def local(cls, path: Path) -> Endpoint:
        if len(bytes(path)) > _LONGEST_IPC_PATH:
            raise SettingsError(f"The socket path {path} is too long", "Choose one under 100 bytes")
        return cls(path=path)

    @property
    def is_local(self) -> bool:
        """Whether only this machine can reach it."""
        try:
            return self.path is not None or ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return False

    def __str__(self) -> str:
        return f"ipc://{self.path}" if self.path else f"tcp://{self.host}:{self.port}"


def runtime_folder() -> Path:
    """Return this user's private folder for local sockets.

    It ignores TMPDIR and XDG_RUNTIME_DIR: an emergency stop typed in any terminal must find a robot
    that systemd started with another environment.
    """
    folder = Path(os.environ.get(RUNTIME_VARIABLE) or f"/tmp/robolearn-{os.getuid()}")
    remedy = f"Remove it, or name another folder in {RUNTIME_VARIABLE}"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}", remedy) from error
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise InputError(f"{folder} is not a folder that only you can open", remedy)
    return folder
