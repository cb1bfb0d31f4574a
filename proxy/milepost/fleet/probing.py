"""Ask a backend what it is, what it is doing, and whether its process is still there.

This module only gathers the facts. `judging.py` decides what they mean for the backend's health.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

import aiohttp
import structlog

from milepost.config import Settings
from milepost.core.backend_state import Load
from milepost.engines.base import Activity, BackendInfo, Engine, NotReady
from milepost.engines.client import NETWORK_ERRORS, Vanished, is_own_shortage
from milepost.engines.detection import probe
from milepost.fleet import stalls
from milepost.fleet.backend import Backend, Health
from milepost.fleet.judging import ProbeFailure, count_leases, open_waits
from milepost.fleet.stalls import Probe, Unanswered
from milepost.state.ledger import Ledger

log = structlog.get_logger()


class Answer(NamedTuple):
    """What a backend has told a probe."""

    engine: Engine  # the backend's present one, unless another kind now runs at its address
    info: BackendInfo
    wants_key: bool


class Prober:
    """Makes the calls that check a backend, each within --probe-timeout.

    `take_answer` is called with each answer to a probe. It must enter the backend in the ledger.
    """

    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        take_answer: Callable[[Backend, Answer], None],
    ) -> None:
        self._settings = settings
        self._ledger = ledger
        self._take_answer = take_answer

    async def probe(self, backend: Backend) -> ProbeFailure | None:
        """Ask a backend what it is. Return how that failed, or None if it answered.

        Raises one of NETWORK_ERRORS if no connection can be made.
        """
        leases_before = count_leases(backend, self._ledger)
        server_engine = None
        server = backend.server
        if server and not backend.swappable:  # a router's model answers for itself
            if server.evidence.failures or not server.usable:
                reason = "its server does not answer"
                return ProbeFailure(server.evidence.probe, Health.DOWN, reason)
            server_engine = server.engine

        heard = asyncio.Event()
        try:
            async with backend.client.clock.timeout(self._settings.probe_timeout):
                answer = Answer(*await probe(backend.engine, server_engine, heard.set))
            if answer.engine is not backend.engine:
                await self.try_briefly(backend.engine.close())
            self._take_answer(backend, answer)
        except (aiohttp.ClientConnectorError, Vanished):
            raise
        except NotReady as error:
            return ProbeFailure(Probe.REFUSED, Health.LOADING, str(error))
        except TimeoutError:
            outcome = Probe.MUTE
            if heard.is_set():
                outcome = Probe.SLOW
            return ProbeFailure(outcome, Health.DOWN, "its probes time out")
        except NETWORK_ERRORS as error:
            return ProbeFailure(Probe.REFUSED, Health.DOWN, type(error).__name__)
        except Exception:
            log.exception("probe failed", backend=backend.name)
            return ProbeFailure(Probe.REFUSED, Health.DOWN, "probe failed")
        self._note_load(backend, answer, leases_before)
        return None

    async def ask_activity(self, backend: Backend, failure: ProbeFailure | None) -> Activity:
        """Return what an engine says it is doing, or an empty `Activity` if it need not be asked.

        `failure` is that of the probe just before. Raises OSError for a shortage of Milepost's
        own, such as of file descriptors.
        """
        if not self._should_ask_activity(backend, failure):
            return Activity()
        try:
            async with backend.client.clock.timeout(self._settings.probe_timeout):
                activity = await backend.engine.activity()
        except NETWORK_ERRORS as error:
            if is_own_shortage(error):
                raise
            activity = self._activity_when_mute(backend)
        load_is_from_earlier_probe = failure is not None and bool(backend.engine.info.load)
        if activity.working and load_is_from_earlier_probe:
            return Activity()
        return activity

    async def has_died(self, backend: Backend) -> bool:
        """Tell whether a backend's process is gone or is starting again, by one quick call."""
        try:
            async with backend.client.clock.timeout(self._settings.probe_timeout):
                answer = await backend.client.call("/v1/models")
        except aiohttp.ClientConnectorError as error:
            return isinstance(error.os_error, ConnectionError)
        except TimeoutError:
            return False
        except NETWORK_ERRORS as error:
            return not is_own_shortage(error)
        return answer.status in (502, 503)

    async def try_briefly(self, work: Awaitable[None]) -> None:
        """Run an engine's housekeeping, and give up on it at a network error or the timeout."""
        with suppress(*NETWORK_ERRORS):
            # Not `wait_for`, which can swallow a cancellation.
            async with asyncio.timeout(self._settings.probe_timeout):
                await work

    def _note_load(self, backend: Backend, answer: Answer, leases_before: int) -> None:
        """Tell the scheduler a backend's limits, and how much of its load is other clients'."""
        state = self._ledger.backends[backend.name]
        state.context = answer.info.context
        state.reserves_output = answer.engine.reserves_output
        state.load = answer.info.load or Load()
        state.load_seconds = answer.info.load_seconds
        state.flags = answer.engine.state_flags()
        # The engine counted at some moment of the probe, while our requests came and went.
        ours = max(leases_before, len(state.running))
        state.others = max(state.load.running + state.load.waiting - ours, 0)

    def _should_ask_activity(self, backend: Backend, failure: ProbeFailure | None) -> bool:
        """Tell whether an engine may be stuck, and could still say what it is doing."""
        evidence = backend.evidence
        waits = open_waits(backend, self._ledger)
        probe_was_mute = failure is not None and failure.probe is Probe.MUTE
        if probe_was_mute and backend.engine.always_answers:
            return False
        silence = stalls.silence(evidence, waits, backend.client.clock.now)
        requests_are_silent = bool(waits) and silence >= stalls.ASK_SECONDS
        return requests_are_silent or evidence.has_open_question

    def _activity_when_mute(self, backend: Backend) -> Activity:
        """Return what it means that an engine's work loop gave no answer.

        A save or a restore holds that loop, even after Milepost has hung up on the call.
        """
        activity = backend.engine.activity_when_mute()
        if activity.working is not False:
            return activity
        state = self._ledger.backends.get(backend.name)
        is_in_step = state is not None and state.preparing is not None
        was_in_step = backend.evidence.activity.counters is Unanswered.DURING_STEP
        if is_in_step or was_in_step:
            return Activity(counters=Unanswered.DURING_STEP)
        return Activity(working=False, counters=Unanswered.UNEXPLAINED)
