"""Tell a backend's health what each attempt on it has shown."""

import asyncio

from milepost.gateway.choosing import note_hung
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange


def stop_watching(context: Context, exchange: Exchange, attempt: Attempt) -> None:
    """Tell the backend's health what the attempt has shown, and note whether its client gave up on a hang."""
    backend, task = attempt.backend, asyncio.current_task()
    if attempt not in backend.evidence.requests:
        return
    backend.evidence.requests.remove(attempt)
    if attempt.heard is not None:
        backend.evidence.note_progress(attempt.heard)
    given_up = task and task.cancelling() and not exchange.error
    if given_up and backend.evidence.note_given_up(
        attempt, attempt.lease.candidate.cost.prefill, backend.client.clock.now
    ):
        note_hung(context, exchange, backend.name)
