"""The calls and files that only Linux has, and what is done without them on other systems.

No other module asks which system it runs on. The branches for macOS follow its manual, and have
not been run on a Mac.
"""

from __future__ import annotations

import ctypes
import fcntl
import ipaddress
import os
import re
import resource
import select
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

DEVICES, SYSTEM, PROCESSES = Path("/dev"), Path("/sys"), Path("/proc")

_CGROUP_LIMITS = ("fs/cgroup/memory.max", "fs/cgroup/memory/memory.limit_in_bytes")
_BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}  # the last is Arm's
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h
_OPEN_MAX = 10240  # macOS reports no hard limit on open files, but may refuse more than this
_CAMERA_NUMBERS = 8  # how many to try where cameras cannot be listed

Host = ipaddress.IPv4Address | ipaddress.IPv6Address


# Processors and memory


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def leave_first_core() -> None:
    """Keep this thread, and those that it starts, off one core. Other systems cannot be told to."""
    if sys.platform == "linux" and usable_cores() > 1:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[1:])


def cpu_has_bfloat16() -> bool:
    with suppress(OSError):
        return not _BFLOAT16_FLAGS.isdisjoint((PROCESSES / "cpuinfo").read_text().split())
    return False


def memory_bytes() -> int:
    """Return the least of the machine's memory, its container's, and this process's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int((SYSTEM / name).read_text()))
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(address_space)
    return min(limits)


def tune_allocator() -> None:
    """Have glibc keep freed memory, in one heap.

    By default each large tensor is mapped, faulted in page by page and unmapped again, which can
    take longer than the arithmetic on it.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_ARENA_MAX, 1)


# Files


def allow_descriptors(count: int) -> None:
    """Raise the limit on open files to `count`, or as near to it as the system allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(count, _OPEN_MAX if hard == resource.RLIM_INFINITY else hard)
    if soft < wanted:
        with suppress(OSError, ValueError):  # the present limit may well be enough
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def flush_to_disk(descriptor: int) -> None:
    """Make what was written survive a power loss. On macOS, fsync stops at the drive's cache."""
    if sys.platform == "darwin":
        with suppress(OSError):  # some file systems lack it, and fsync reports any other failure
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def current_path(descriptor: int) -> str:
    """Return the name that an open file has now, even if it was renamed."""
    if sys.platform == "darwin":
        name = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024))
        return os.fsdecode(name.partition(b"\0")[0])
    return str((PROCESSES / f"self/fd/{descriptor}").readlink())


def open_folder_of(pid: str, descriptor: str) -> int:
    """Open a folder that another process has open. Only Linux can; others raise an OSError."""
    return os.open(PROCESSES / pid / "fd" / descriptor, os.O_DIRECTORY)


# The owners of sockets


class TcpSocket(NamedTuple):
    host: Host
    peer: tuple[Host, int]
    owner: int


def has_peer_credentials() -> bool:
    """Whether ZeroMQ can be relied on to tell which user connects to an ipc:// socket."""
    return sys.platform == "linux"


def default_endpoint(role: str, port: int) -> str:
    """Only Linux tells whose process is behind a port, so elsewhere take a private socket file."""
    if sys.platform == "linux":
        return f"tcp://127.0.0.1:{port}"
    return f"ipc://{Path.home()}/.robolearn-{role}"


def lists_tcp_owners() -> bool:
    return (PROCESSES / "net/tcp").exists()


def tcp_sockets_on(port: int) -> Iterator[TcpSocket]:
    """Yield the open sockets on a port. Closed ones are skipped: Linux lists them as root's."""
    suffix = f":{port:04X}"
    for table in filter(Path.exists, (PROCESSES / "net/tcp", PROCESSES / "net/tcp6")):
        for line in table.read_text().splitlines():
            if suffix in line:
                _, own, peer, _, _, _, _, owner, _, inode, *_ = line.split()
                if own.endswith(suffix) and inode != "0":
                    yield TcpSocket(_parse_address(own)[0], _parse_address(peer), int(owner))


def parse_host(spelling: str | bytes) -> Host:
    host = ipaddress.ip_address(spelling)
    return getattr(host, "ipv4_mapped", None) or host


def _parse_address(text: str) -> tuple[Host, int]:
    """Parse an address in /proc, which is written as 32-bit words in this machine's byte order."""
    words, _, port = text.partition(":")
    packed = b"".join(struct.pack("=I", int(words[i : i + 8], 16)) for i in range(0, len(words), 8))
    return parse_host(packed), int(port, 16)


# Serial ports, cameras and rendering


def input_waiter(descriptor: int) -> Callable[[float], bool]:
    """Return a function that waits some seconds for a device's input, and says if it came.

    poll() takes descriptors of any number, but on macOS it does not work on devices.
    """
    if sys.platform != "linux":
        return lambda seconds: bool(select.select([descriptor], [], [], seconds)[0])
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return lambda seconds: bool(poller.poll(1000 * seconds))


def ask_for_low_latency(port: Any) -> None:
    """Keep an FTDI adapter from holding replies for 16 ms. pyserial can ask only on Linux."""
    if sys.platform == "linux":
        with suppress(ValueError):  # most other adapters have no such mode
            port.set_low_latency_mode(True)


def latency_timer(port: str) -> tuple[Path, int] | None:
    """Return the file that holds an FTDI adapter's delay, and that delay in ms."""
    path = SYSTEM / "bus/usb-serial/devices" / Path(port).resolve().name / "latency_timer"
    found = path.is_file() and re.match(r"\d+", path.read_text())
    return (path, int(found[0])) if found else None


def stable_path(device: Path, kind: str) -> str:
    """Return a name for the device that stays the same after replugging, if it has one."""
    links = sorted(DEVICES.glob(f"{kind}/by-id/*"))
    return str(next((link for link in links if link.resolve() == device.resolve()), device))


def camera_device(number: str) -> str:
    """Return the path of the camera with that number. On other systems it has only the number."""
    return f"/dev/video{number}" if sys.platform == "linux" else number


def camera_devices() -> Iterator[tuple[str, str]]:
    """Yield each camera's device and name. Other systems cannot list them, so get numbers to try.

    The second device that most cameras have, for metadata, is left out.
    """
    if sys.platform != "linux":
        yield from ((str(number), f"camera {number}") for number in range(_CAMERA_NUMBERS))
    for folder in sorted(SYSTEM.glob("class/video4linux/video*")):
        if (folder / "index").read_text().strip() == "0":
            yield stable_path(DEVICES / folder.name, "v4l"), (folder / "name").read_text().strip()


def open_camera(cv2: Any, device: str) -> Any:
    """Return an OpenCV capture of what `camera_device` names, or of any other device's path."""
    if sys.platform == "linux":
        return cv2.VideoCapture(device, cv2.CAP_V4L2)
    return cv2.VideoCapture(int(device) if device.isdecimal() else device, cv2.CAP_ANY)


def opengl_backends() -> dict[str, str]:
    """Return MuJoCo's backends that need no window, and their libraries. The best comes first."""
    return {"cgl": "OpenGL"} if sys.platform == "darwin" else {"egl": "EGL", "osmesa": "OSMesa"}
