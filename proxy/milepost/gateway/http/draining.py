"""Decide how long Milepost takes to stop.

A replica that its supervisor stops has others to take over, but a balancer sends it requests until
it has failed a few checks, and its replies may run for minutes. A lone Milepost is down until it
has stopped, and whoever presses Ctrl-C is waiting.
"""

from typing import NamedTuple

from milepost.config import Settings


class DrainTimes(NamedTuple):
    """The two stages of stopping, in seconds."""

    delay: float  # for which it is unready, and still serves as usual
    timeout: float  # that the requests in progress have after that


QUICK = DrainTimes(delay=0.0, timeout=25.0)
# HAProxy's default checks take 6 s to give a server up.
REPLICA = DrainTimes(delay=10.0, timeout=300.0)


def drain_times(settings: Settings, *, terminated: bool) -> DrainTimes:
    """Return the times for a stop. `terminated` says that SIGTERM has asked for it."""
    times = QUICK
    if terminated and settings.redis:
        times = REPLICA
    if terminated and settings.drain_delay is not None:
        times = times._replace(delay=settings.drain_delay)
    if settings.drain_timeout is not None:
        times = times._replace(timeout=settings.drain_timeout)
    return times
