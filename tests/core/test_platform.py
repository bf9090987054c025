"""What robolearn does where it is not on Linux. The module is told so, and real code then runs."""

import fcntl
import os
import re
import resource
import select
import stat
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import serial

from robolearn.core import platform
from robolearn.core.errors import Fault, InputError
from robolearn.core.files import Folder, write_atomically
from robolearn.core.process import give_way
from robolearn.robot.cameras import Capture, opencv
from robolearn.robot.drivers.serial_port import Port
from robolearn.tools.init import find_cameras
from robolearn.wire.endpoint import Endpoint, runtime_folder
from robolearn.wire.sockets import Dealer, Router
from robolearn.wire.v1.control_pb2 import Command

LINUX_ONLY = re.compile(
    r"""sys\.platform|["']/(proc|sys)\b|["']/dev/video|by-id/|video4linux|cgroup|CAP_V4L|mallopt"""
    r"|sched_[gs]et|prctl|fdatasync|os\.fsync|setrlimit|select\.e?poll|set_low_latency_mode"
    r"|O_PATH|O_TMPFILE|SO_PEERCRED|memfd_create|eventfd|pidfd|posix_fa(dvise|llocate)|os\.pipe2"
)


@pytest.fixture
def mac(monkeypatch, tmp_path):
    """Take away what macOS lacks, and add its fcntl commands. Return a list of those used."""
    used = []

    def control(descriptor, command, argument=b""):
        used.append(command)
        name = Path(f"/proc/self/fd/{descriptor}").readlink()
        return bytes(name).ljust(len(argument), b"\0")

    monkeypatch.setattr(platform, "sys", SimpleNamespace(platform="darwin"))
    for folder in ("PROCESSES", "SYSTEM"):
        monkeypatch.setattr(platform, folder, tmp_path / "absent")
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.delattr(os, "sched_setaffinity")
    monkeypatch.delattr(select, "poll")
    monkeypatch.setattr(
        serial.Serial, "set_low_latency_mode", Mock(side_effect=NotImplementedError)
    )
    for command in ("F_GETPATH", "F_FULLFSYNC"):
        monkeypatch.setattr(fcntl, command, command, raising=False)
    monkeypatch.setattr(platform, "fcntl", SimpleNamespace(**vars(fcntl) | {"fcntl": control}))
    return used


def test_only_one_module_names_what_only_linux_has():
    package = Path(platform.__file__).parents[1]
    modules = [path for path in package.rglob("*.py") if LINUX_ONLY.search(path.read_text())]
    assert modules == [Path(platform.__file__)]


def test_a_learner_shares_the_machine_without_choosing_cores(mac, monkeypatch):
    monkeypatch.setattr(os, "nice", nice := Mock())
    monkeypatch.setattr(platform, "ctypes", None)
    give_way(leave_a_core=True)
    platform.tune_allocator()
    nice.assert_called_once()
    assert platform.usable_cores() == os.cpu_count()
    assert platform.memory_bytes() > 2**30 and not platform.cpu_has_bfloat16()


def test_a_containers_memory_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "SYSTEM", tmp_path)
    write_atomically(tmp_path / "fs/cgroup/memory.max", b"max\n")
    assert platform.memory_bytes() > 2**30
    write_atomically(tmp_path / "fs/cgroup/memory.max", b"1000000\n")
    assert platform.memory_bytes() == 1_000_000


def test_durable_writes_reach_past_the_drives_cache_where_they_can(mac, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", fsync := Mock())
    write_atomically(tmp_path / "file", b"data")
    assert mac == ["F_FULLFSYNC"] * 2 and not fsync.called
    platform.fcntl.fcntl = Mock(side_effect=OSError)
    write_atomically(tmp_path / "file", b"data")
    assert fsync.call_count == 2


def test_a_folder_is_followed_when_it_is_renamed(mac, tmp_path):
    (tmp_path / "old").mkdir()
    with closing(Folder(tmp_path / "old")) as folder:
        (tmp_path / "old").rename(tmp_path / "new")
        (folder.path / "file").touch()
    assert (tmp_path / "new/file").exists()


@pytest.mark.parametrize(
    ("limits", "count", "raised"),
    [
        ((256, resource.RLIM_INFINITY), 1024, [1024]),
        ((256, resource.RLIM_INFINITY), 10**6, [10240]),
        ((1024, 4096), 8192, [4096]),
        ((1024, 4096), 1024, []),
    ],
)
def test_the_limit_on_open_files_rises_no_further_than_allowed(monkeypatch, limits, count, raised):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits)
    monkeypatch.setattr(resource, "setrlimit", setter := Mock(side_effect=ValueError))
    platform.allow_descriptors(count)
    assert [call.args[1] for call in setter.mock_calls] == [(soft, limits[1]) for soft in raised]


def exchange(router):
    with closing(Dealer(router.endpoint)) as dealer:
        for _ in range(1000):
            dealer.send(Command(verb="hello"))
            if envelope := router.receive(0.01):
                return Command.FromString(envelope.open()).verb
    return None


@pytest.mark.parametrize("insecure", [False, True])
def test_a_local_socket_is_closed_to_other_users_by_its_permissions(mac, insecure):
    path, umask = runtime_folder() / "permissions", os.umask(0)
    try:
        router = Router(Endpoint.local(path), insecure=insecure)
    finally:
        os.umask(umask)
    with closing(router):
        assert stat.S_IMODE(path.stat().st_mode) == (0o777 if insecure else 0o600)
        assert exchange(router) == "hello"


@pytest.mark.parametrize("insecure", [False, True])
def test_a_loopback_port_works_and_warns_that_other_users_can_connect(mac, caplog, insecure):
    with closing(Router(Endpoint("127.0.0.1", 0), insecure=insecure)) as router:
        assert exchange(router) == "hello"
    assert (f"other users can connect to {router.endpoint}" in caplog.text) != insecure


def test_the_default_endpoint_is_closed_to_other_users(mac, monkeypatch, private_sockets):
    monkeypatch.setenv("HOME", str(private_sockets))
    endpoint = Endpoint.parse(platform.default_endpoint("serve", 7541))
    with closing(Router(endpoint)):
        assert endpoint.path.parent == private_sockets and not endpoint.path.stat().st_mode & 0o077


def test_a_serial_port_is_read_without_poll_or_a_low_latency_mode(mac):
    device, terminal = os.openpty()
    with closing(Port(os.ttyname(terminal), 115200)) as port:
        port.open()
        assert port.receive(0.01) == b""
        os.write(device, b"reply")
        assert port.receive(5) == b"reply"
        os.close(device)
        os.close(terminal)
        with pytest.raises(Fault, match="unplugged"):
            port.receive(5)


def test_cameras_are_found_and_opened_by_their_numbers(mac, monkeypatch):
    def open_camera(number, backend):
        frame = np.zeros((48, 64, 3), np.uint8) if number in (0, 1) else None
        assert backend != opencv().CAP_V4L2
        return Mock(read=lambda: (frame is not None, frame), get=lambda _: 30.0)

    monkeypatch.setattr(opencv(), "VideoCapture", open_camera)
    assert [found.camera for found in find_cameras()] == ["0", "1"]
    with pytest.raises(InputError, match=r"no picture from 2\. Allow your terminal"):
        Capture("main", "2").open()
