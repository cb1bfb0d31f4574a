"""What the commands that start the proxy share: listening on a port, and waiting for a signal."""

import asyncio
import errno
import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from milepost.config import Settings
from milepost.config.errors import ConfigError, quoted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def stop_signal(note: Callable[[signal.Signals], None] | None = None) -> asyncio.Event:
    """Return an event that the first SIGINT or SIGTERM sets. A second kills the process at once.

    `note` is told which of the two came first.
    """
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()

    def on_signal(received: signal.Signals) -> None:
        if note:
            note(received)
        stop.set()
        for number in STOP_SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, on_signal, number)
    return stop


@contextmanager
def binding(settings: Settings) -> Iterator[None]:
    """Report a failure to listen as a mistake in --host or --port."""
    try:
        yield
    except (socket.gaierror, UnicodeError):
        host = quoted(settings.host)
        message = f"--host: {host} is not an address or a known name, such as 127.0.0.1"
        raise ConfigError(message) from None
    except OSError as error:
        flag = "--host"
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            flag = "--port"
        reason = str(error)
        if error.errno:
            reason = os.strerror(error.errno)
        address = f"{settings.host}:{settings.port}"
        message = f"cannot listen on {address}: {reason}; choose another {flag}"
        raise ConfigError(message) from None
