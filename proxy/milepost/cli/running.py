"""The commands that start the proxy share this module, to listen on a port and to wait for a signal."""

import asyncio
import errno
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from milepost.config import Settings
from milepost.config.errors import ConfigError, quoted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def stop_signal() -> asyncio.Event:
    """Return an event that the first SIGINT or SIGTERM sets. A second one kills the process at once."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def on_signal() -> None:
        stop.set()
        for number in STOP_SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, on_signal)
    return stop


@contextmanager
def binding(settings: Settings) -> Iterator[None]:
    """Report a failure to listen as a mistake in --host or --port."""
    try:
        yield
    except (socket.gaierror, UnicodeError):
        message = f"--host: {quoted(settings.host)} is not an address or a known name, such as 127.0.0.1"
        raise ConfigError(message) from None
    except OSError as error:
        flag = "--port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "--host"
        reason = os.strerror(error.errno) if error.errno else error
        message = f"cannot listen on {settings.host}:{settings.port}: {reason}; choose another {flag}"
        raise ConfigError(message) from None
