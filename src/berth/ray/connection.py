"""Connects to a Ray cluster, with usage reporting turned off and a time limit."""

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
from berth.ray.internals import reload_environment

_PROBE_SECONDS = 5
_NAMESPACE = "serve"  # the one that `serve.run` would choose
_ADVICE = "Start one with `ray start --head`, or give its head's address, as in 10.0.0.1:6379."


class NoClusterError(InputError):
    """The address is `auto`, and no Ray cluster is running on this machine."""


@contextlib.contextmanager
def connect(config: ServerConfig) -> Iterator[None]:
    """Stay connected for the length of the context. An existing connection is left as it is."""
    if ray.is_initialized():
        yield
        return
    _init_ray(config)
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def connect_or_start(config: ServerConfig) -> Iterator[None]:
    """Connect for an application builder, whose caller may yet call `ray.init` in its own way.

    If there is no cluster, start one for this process and leave it running, as `serve.run` would.
    """
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(connect(config))
        except NoClusterError:
            # Without a token, Ray's ports would run any code that they are sent.
            os.environ.setdefault("RAY_AUTH_MODE", "token")
            reload_environment()
            ray.init(include_dashboard=False, namespace=_NAMESPACE)
        yield


def _init_ray(config: ServerConfig) -> None:
    """Call `ray.init` with a time limit. On its own, it would retry for many minutes."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    address = config.ray or "auto"
    if address.lower() == "auto":
        address = os.environ.get("RAY_ADDRESS") or "auto"
    if address != "auto":
        _check_reachable(address)
    options: Any = {"namespace": _NAMESPACE, "logging_level": logging.ERROR, "log_to_driver": False}
    try:
        submit_to_daemon_thread(lambda: ray.init(address, **options)).result(config.ray_seconds)
    except TimeoutError:
        raise BerthError(
            f"The Ray cluster at {address} did not answer in {config.ray_seconds:g} s "
            "(--ray-seconds). Check that `ray status` reaches it, and that this machine is one "
            "of its nodes."
        ) from None
    except Exception as error:
        if address == "auto" and "find any running" in str(error):
            raise NoClusterError(f"No Ray cluster is running on this machine. {_ADVICE}") from error
        raise BerthError(f"Cannot join the Ray cluster at {address}: {error}") from error


def _check_reachable(address: str) -> None:
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or "://" in address:
        raise InputError(
            f"--ray is {address!r}. Give auto, or the head's HOST:PORT as `ray start` prints it, "
            "and run Berth on one of the cluster's nodes."
        )
    try:
        socket.create_connection((host, port), _PROBE_SECONDS).close()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BerthError(f"Cannot reach a Ray cluster at {address}: {reason}. {_ADVICE}") from error
