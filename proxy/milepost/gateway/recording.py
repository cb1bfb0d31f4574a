"""Append each served prompt's hashes to the file of `--record`, off the event loop."""

import asyncio
import os
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec
import structlog

from milepost.gateway.exchange import Exchange
from milepost.insight.recorded import VERSION, Recorded, packed

log = structlog.get_logger()

MOST_PENDING = 4096  # a stalled disk loses the oldest
INTERVAL = 0.5
PRIVATE = 0o600  # hashes confirm a guess at a prompt


class Recorder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._pending: deque[Recorded] = deque(maxlen=MOST_PENDING)
        self._failing = False

    def note(self, exchange: Exchange, now: float) -> None:
        attempt, ask, turn = exchange.attempt, exchange.demand.ask, exchange.demand.turn
        if ask is None or attempt is None or attempt.status != 200:
            return
        prompt = ask.prompt
        line = Recorded(
            VERSION,
            round(exchange.arrived, 3),
            round(now - exchange.arrived, 3),
            ask.model,
            attempt.reply.output_tokens or 0,
            prompt.keys,
            packed(prompt.ends),
            prompt.system_end,
            prompt.first_turn_end,
            prompt.last_message_end,
            list(prompt.boundaries),
            list(turn.message_hashes),
            turn.label,
            turn.side,
        )
        self._pending.append(line)

    async def flush(self) -> None:
        if self._pending:
            lines = list(self._pending)
            self._pending.clear()
            await asyncio.to_thread(self._write, lines)

    def _write(self, lines: list[Recorded]) -> None:
        try:
            with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, PRIVATE)) as file:
                if self._path.is_file():  # and not a pipe or a terminal
                    os.fchmod(file.fileno(), PRIVATE)
                file.write(msgspec.json.Encoder().encode_lines(lines))
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.warning("cannot write the trace of --record", cause=str(error))
            self._failing = True


@asynccontextmanager
async def recording(path: Path | None) -> AsyncIterator[Recorder | None]:
    if path is None:
        yield None
        return
    recorder = Recorder(path)

    async def follow() -> None:
        while True:
            await asyncio.sleep(INTERVAL)
            await asyncio.shield(recorder.flush())

    following = asyncio.create_task(follow())
    try:
        yield recorder
    finally:
        following.cancel()
        await recorder.flush()
