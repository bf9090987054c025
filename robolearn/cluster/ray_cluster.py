"""Connects to a Ray cluster and checks that it has room. Ray itself would wait for ever."""

from __future__ import annotations

import logging
import os
import socket
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from robolearn.core import plugins
from robolearn.core.errors import InputError
from robolearn.core.platform import usable_cores
from robolearn.core.settings import Settings
from robolearn.wire.endpoint import Endpoint

Resources = Mapping[str, float]

MIN_CPU = 0.01  # Ray does not spread actors that ask for nothing
_SECONDS_TO_CONNECT = 3.0
_REMEDY = 'Start one with `ray start --head`, correct the address, or use the address "local"'
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DISABLE_IMPORT_WARNING": "1",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",  # a part that asks for no GPU sees none
}
_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
    "RAY_worker_niceness": "0",  # or robots would give way to everything else
}


class RaySettings(Settings):
    address: str = "local"
    """The Ray cluster: local starts one here, auto finds one, or give its HOST:PORT."""


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yield the module `ray`, connected to that cluster."""
    is_local = address.lower() == "local"
    os.environ.update(_QUIET | (_LOCAL if is_local else {}))
    ray = plugins.extra("ray", "ray", "A cluster")
    if is_local:
        options = {"address": "local", "include_dashboard": False, "num_cpus": usable_cores()}
        options |= {"object_store_memory": 2**28}  # only commands and reports pass through it
    else:
        found = _find_address(ray) if address.lower() == "auto" else address
        options = {"address": _check_reachable(found)}
    try:
        ray.init(**options, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError) as error:
        cause = f"Cannot join the Ray cluster at {address}: {str(error).splitlines()[0][:300]}"
        raise InputError(cause.rstrip("."), _REMEDY) from error
    try:
        yield ray
    finally:
        ray.shutdown()


def _find_address(ray: Any) -> str:
    if given := os.environ.get("RAY_ADDRESS"):
        return given
    try:
        return ray._private.services.canonicalize_bootstrap_address("auto")
    except ConnectionError as error:
        raise InputError("This machine is in no Ray cluster", _REMEDY) from error


def _check_reachable(address: str) -> str:
    try:
        endpoint = Endpoint.parse(address)
        place = endpoint.host.strip("[]"), endpoint.port
        socket.create_connection(place, _SECONDS_TO_CONNECT).close()
    except InputError as error:
        remedy = "Give local, auto, or the HOST:PORT that `ray start --head` printed"
        raise InputError(f"'{address}' is not the address of a Ray cluster", remedy) from error
    except OSError as error:
        cause = f"No Ray cluster answers at {address}: {error.strerror or 'timed out'}"
        raise InputError(cause, _REMEDY) from error
    return address


def check_room(ray: Any, needs: Mapping[str, Resources], all_at_once: bool = True) -> None:
    """Raise unless the nodes have the resources that `needs` gives for each name."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    remedy = "Ask for less, or add a node: `ray start --address HEAD --resources '{\"NAME\": 1}'`"
    total = Counter[str]()
    for name, wanted in needs.items():
        total.update(wanted)
        if not any(all(node.get(key, 0) >= n for key, n in wanted.items()) for node in nodes):
            most = {key: max(node.get(key, 0) for node in nodes) for key in wanted}
            raise InputError(
                f"No node has what {name} needs: {format_resources(wanted)}. "
                f"The most is {format_resources(most)}",
                remedy,
            )
    free = ray.available_resources()
    for key, amount in total.items():
        if all_at_once and amount > free.get(key, 0) + 1e-6:
            cause = f"This needs {key} {amount:g} in all, and the cluster has {free.get(key, 0):g}"
            raise InputError(f"{cause} free", remedy)


def as_options(resources: Resources) -> dict[str, Any]:
    custom = {name: n for name, n in resources.items() if name not in ("CPU", "GPU")}
    usual = {"num_cpus": resources.get("CPU", 0), "num_gpus": resources.get("GPU", 0)}
    return usual | {"resources": custom, "scheduling_strategy": "SPREAD"}


def format_resources(resources: Resources) -> str:
    return ", ".join(f"{name} {amount:g}" for name, amount in resources.items())
