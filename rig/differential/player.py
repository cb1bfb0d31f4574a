"""Play a day on both arms, as clients that time out, retry and cancel."""

import asyncio
import json
import re
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import aiohttp

from rig.differential.bodies import WORD
from rig.differential.day import KEY, Ask, Day
from rig.differential.record import Attempt, Record, Span
from rig.differential.stage import Direct, through_milepost

ANSWER_TIMEOUT = 120  # after which a patient client takes its request for lost
MAX_RETRIES = 2  # as in the official SDKs; those while the engine restarts are not counted
RETRY_SECONDS = 0.2
ENGINE_WORD = re.compile(rf"\b{WORD.strip()}\b")
ERROR_EVENT = re.compile(r'^(event: (error|response\.failed)\ndata: |data: ?\{"error"|error: ).*', re.MULTILINE)


async def play_both(day: Day, folder: Path, environment: Mapping[str, str]) -> tuple[Record, Record]:
    """Return the records of the direct arm and of the one through Milepost, whose process gets `environment`."""
    async with asyncio.TaskGroup() as group:
        direct = group.create_task(play(day, Direct(day.setup, folder / "direct")))
        proxied = group.create_task(play(day, through_milepost(day.setup, folder / "milepost", environment)))
    return direct.result(), proxied.result()


async def play(day: Day, arm: Direct) -> Record:
    # No connection is kept, so none can be found closed after a restart.
    connector = aiohttp.TCPConnector(force_close=True)
    try:
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as http:
            await arm.start()
            player = _Player(arm, http)
            async with asyncio.TaskGroup() as group:
                group.create_task(_bring_about_incidents(day, arm))
                for conversation in day.conversations:
                    group.create_task(player.converse(conversation))
    finally:
        await arm.stop()
    return await asyncio.to_thread(arm.record, player.attempts)


async def _bring_about_incidents(day: Day, arm: Direct) -> None:
    began = time.monotonic()
    for incident in day.incidents:
        await asyncio.sleep(began + incident.at - time.monotonic())
        await arm.bring_about(incident)


class _Player:
    """The clients of one arm."""

    def __init__(self, arm: Direct, http: aiohttp.ClientSession) -> None:
        self.attempts: list[Attempt] = []
        self._arm = arm
        self._http = http

    async def converse(self, conversation: tuple[Ask, ...]) -> None:
        for ask in conversation:
            await asyncio.sleep(ask.pause)
            if ask.cancelled_after is None:
                await self._insist(ask)
            else:
                await self._attempt(ask, ask.cancelled_after)

    async def _insist(self, ask: Ask) -> None:
        for patience in ask.timeouts:
            attempt = await self._attempt(ask, patience)
            if attempt.outcome == "served":
                return
        retries = 0
        while retries <= MAX_RETRIES:
            attempt = await self._attempt(ask, patience=None)
            if not _is_worth_retrying(attempt):
                return
            if not any(outage.overlaps(attempt.span) for outage in self._arm.outages):
                retries += 1
            await asyncio.sleep(RETRY_SECONDS)

    async def _attempt(self, ask: Ask, patience: float | None) -> Attempt:
        began = time.monotonic()
        starved_before = self._arm.starved()
        attempt = Attempt(ask.number, Span(began, began), "failed")
        try:
            async with asyncio.timeout(patience or ANSWER_TIMEOUT):
                attempt = await self._send(ask, attempt)
        except TimeoutError:
            attempt = replace(attempt, outcome="unanswered")
            if patience:
                attempt = replace(attempt, outcome="hung up")
        except aiohttp.ClientError as error:
            attempt = replace(attempt, error=repr(error))
        starved = max(0, self._arm.starved() - starved_before)
        attempt = replace(attempt, span=Span(began, time.monotonic()), starved=starved)
        self.attempts.append(attempt)
        return attempt

    async def _send(self, ask: Ask, attempt: Attempt) -> Attempt:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
        headers["x-request-id"] = f"ask-{ask.number}"  # to find it in Milepost's log
        body = json.dumps(ask.body, ensure_ascii=ask.number % 2 == 0).encode()  # clients differ in this
        async with self._http.post(self._arm.front.url + ask.path, data=body, headers=headers) as response:
            answer = await response.text(errors="replace")
        attempt = replace(attempt, status=response.status)
        if response.status != 200:
            return replace(attempt, error=answer)
        if event := ERROR_EVENT.search(answer):
            return replace(attempt, error=event[0])
        return replace(attempt, outcome="served", words=len(ENGINE_WORD.findall(answer)))


def _is_worth_retrying(attempt: Attempt) -> bool:
    is_client_error = attempt.status is not None and 400 <= attempt.status < 500
    return attempt.outcome == "failed" and not is_client_error
