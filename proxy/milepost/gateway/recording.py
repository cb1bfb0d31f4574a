"""Append each served prompt's hashes to the file of `--record`."""

from collections import deque
from pathlib import Path

import msgspec

from milepost.gateway.exchange import Exchange
from milepost.insight.recorded import VERSION, Recorded, packed
from milepost.private_files import Write, append_private

MOST_PENDING = 4096  # a stalled disk loses the oldest


class Recorder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._pending: deque[Recorded] = deque(maxlen=MOST_PENDING)

    def note(self, exchange: Exchange, now: float) -> None:
        attempt, request = exchange.attempt, exchange.request
        if request is None or attempt is None or attempt.status != 200:
            return
        prompt = request.prompt
        line = Recorded(
            VERSION,
            t=round(exchange.arrived, 3),
            seconds=round(now - exchange.arrived, 3),
            model=request.model,
            out=attempt.reply.output_tokens or 0,
            keys=prompt.keys,
            ends=packed(prompt.ends),
            root=prompt.system_end,
            opening=prompt.first_turn_end,
            settled=prompt.last_message_end,
            boundaries=list(prompt.boundaries),
            outline=list(request.message_hashes),
            label=request.session_label,
            side=request.side,
        )
        self._pending.append(line)

    def due(self, last: bool) -> Write | None:
        """Give the write of what has been noted. The file is private, since hashes confirm a guess at a prompt."""
        lines = [self._pending.popleft() for _ in range(len(self._pending))]
        return (lambda: append_private(self._path, msgspec.json.Encoder().encode_lines(lines))) if lines else None
