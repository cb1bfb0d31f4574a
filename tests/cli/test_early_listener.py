"""`milepost run` takes connections before it has loaded, on the address that its settings turn out to name."""

import socket
from contextlib import closing

import pytest

from milepost.cli.early_listener import EarlyListener
from rig.servers import LOOPBACK, free_port


def test_a_caller_that_comes_before_the_proxy_has_loaded_is_kept_for_it():
    port = free_port()
    listener = EarlyListener(["--", "llama-server", "--port", str(port)])
    with closing(listener), socket.create_connection((LOOPBACK, port)) as caller:
        caller.sendall(b"hello")
        connection, _ = listener.take(LOOPBACK, port).accept()
        with connection:
            assert connection.recv(5) == b"hello"


def test_a_wrong_guess_at_the_address_is_closed():
    port = free_port()
    assert EarlyListener(["--port", str(port)]).take("127.0.0.2", port) is None
    socket.create_server((LOOPBACK, port)).close()


@pytest.mark.parametrize(
    "words", [[], ["--port"], ["--port", "http"], ["--port", "70000"], ["--host", "localhost", "--port", "8080"]]
)
def test_an_address_that_is_not_plain_is_left_to_the_settings(words):
    assert EarlyListener(words).take(LOOPBACK, 8080) is None
