"""Open the port of `milepost run` before the rest of Milepost loads, which takes half a second.

llama-server listens almost at once, and its callers rely on that. llama-swap, for one, calls a new
command after a quarter of a second, and waits up to five more if that call is refused. On this
socket the call waits in the backlog. So this module must import nothing that is slow to load.
"""

import socket
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

LOOPBACK = "127.0.0.1"


class EarlyListener:
    """A socket on the address that the command seems to name.

    Nothing is served on it unless the settings, once they have been read, agree.
    """

    def __init__(self, arguments: Sequence[str]) -> None:
        self._socket: socket.socket | None = None
        host = _value_of("--host", arguments) or LOOPBACK
        port = _value_of("--port", arguments)
        # A mistake is reported later, when the settings are read.
        with suppress(OSError, ValueError, OverflowError):
            # This raises for anything but an IPv4 address. A name may stand for several.
            socket.inet_pton(socket.AF_INET, host)
            self._socket = socket.create_server((host, int(port)))

    def take(self, host: str, port: int) -> socket.socket | None:
        """Return the socket if it has this address. Otherwise close it, as it may be in the way."""
        if self._socket and self._socket.getsockname() != (host, port):
            self.close()
        return self._socket

    def close(self) -> None:
        """Close the socket, if there is one."""
        if self._socket:
            self._socket.close()
            self._socket = None


def _value_of(flag: str, arguments: Sequence[str]) -> str:
    """Return the value at the first use of a flag, or an empty string."""
    for word, following in pairwise([*arguments, ""]):
        if word == flag:
            return following
        if word.startswith(f"{flag}="):
            return word.removeprefix(f"{flag}=")
    return ""
