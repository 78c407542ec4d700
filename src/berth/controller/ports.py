"""Private ports for engines."""

import contextlib
import socket
from collections.abc import Iterator

_lent: set[int] = set()


@contextlib.contextmanager
def reserve_port() -> Iterator[int]:
    """One that is free now. An engine binds it late, so it is kept from the other replicas."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port: int = probe.getsockname()[1]
        if port not in _lent:
            break
    _lent.add(port)
    try:
        yield port
    finally:
        _lent.remove(port)
