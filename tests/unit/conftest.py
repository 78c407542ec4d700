"""Unit tests start no server and download nothing."""

import socket

import pytest


@pytest.fixture(autouse=True)
def _forbid_network(monkeypatch):
    def refuse(*arguments):
        pytest.fail("A unit test may not use a socket. Move the test to tests/integration.")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket.socket, "listen", refuse)
