"""Joins a cluster that is running, with no dashboard and no reporting."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import ray

from berth.config.settings import ServerConfig
from berth.controller.threads import submit_to_daemon_thread
from berth.errors import BerthError, InputError

_KNOCK_SECONDS = 5
_NAMESPACE = "serve"  # as `serve.run` would choose
_START_ONE = "Start one with `ray start --head`, or give its head's address, as in 10.0.0.1:6379."


class NoCluster(InputError):
    pass


@contextlib.contextmanager
def joined(service: ServerConfig) -> Iterator[None]:
    """A program that has joined already stays so."""
    if ray.is_initialized():
        yield
        return
    join(service)
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def borrowed(service: ServerConfig) -> Iterator[None]:
    """For a builder, whose caller may yet call `ray.init` with options of its own.

    Where there is no cluster, one is started for this process, as `serve.run` would do next.
    """
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(joined(service))
        except NoCluster:
            os.environ.setdefault("RAY_AUTH_MODE", "token")  # its ports run whatever they are sent
            ray._config.initialize("")  # it read its variables when it was imported
            ray.init(include_dashboard=False, namespace=_NAMESPACE)
        yield


def join(service: ServerConfig) -> None:
    """Ray itself would retry for many minutes."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    address = service.ray or "auto"
    if address.lower() == "auto":
        address = os.environ.get("RAY_ADDRESS") or "auto"
    if address != "auto":
        _knock(address)
    options: Any = {"namespace": _NAMESPACE, "logging_level": logging.ERROR, "log_to_driver": False}
    try:
        submit_to_daemon_thread(lambda: ray.init(address, **options)).result(service.ray_seconds)
    except TimeoutError:
        raise BerthError(
            f"The Ray cluster at {address} did not answer in {service.ray_seconds:g} s "
            "(--ray-seconds). See whether `ray status` reaches it, and that this machine is one "
            "of its nodes."
        ) from None
    except Exception as error:
        if address == "auto" and "find any running" in str(error):
            raise NoCluster(f"No Ray cluster is running on this machine. {_START_ONE}") from error
        raise BerthError(f"Cannot join the Ray cluster at {address}: {error}") from error


def _knock(address: str) -> None:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or "://" in address:
        raise InputError(
            f"--ray is {address!r}. Give auto, or the head's HOST:PORT as `ray start` prints it, "
            "and run Berth on one of the cluster's nodes."
        )
    try:
        socket.create_connection((host, port), _KNOCK_SECONDS).close()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BerthError(
            f"Cannot reach a Ray cluster at {address}: {reason}. {_START_ONE}"
        ) from error
