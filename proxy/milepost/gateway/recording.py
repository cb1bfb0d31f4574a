"""Append each served prompt's hashes to the file of `--record`."""

from collections import deque
from pathlib import Path

import msgspec

from milepost.gateway.exchange import Exchange
from milepost.insight.recorded import VERSION, Recorded, packed
from milepost.private_files import Write, append_private

MAX_PENDING = 4096  # lines; a stalled disk loses the oldest


class Recorder:
    """The lines of the trace that have yet to be written."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pending: deque[Recorded] = deque(maxlen=MAX_PENDING)

    def note(self, exchange: Exchange, now: float) -> None:
        """Add a line for a request that has ended, if it had a prompt and was served."""
        request = exchange.request
        attempt = exchange.attempts.latest
        if request is None or attempt is None or attempt.received.status != 200:
            return
        prompt = request.prompt
        line = Recorded(
            VERSION,
            t=round(exchange.arrived, 3),
            seconds=round(now - exchange.arrived, 3),
            model=request.model,
            out=attempt.received.reply.output_tokens or 0,
            keys=prompt.keys,
            ends=packed(prompt.ends),
            root=prompt.system_end,
            opening=prompt.first_turn_end,
            settled=prompt.last_message_end,
            boundaries=list(prompt.boundaries),
            outline=list(request.message_hashes),
            label=request.origin.session_label,
            side=request.origin.side,
        )
        self._pending.append(line)

    def due(self, last: bool) -> Write | None:
        """Return a function that writes the pending lines, or None if there are none.

        The file is private, since hashes confirm a guess at a prompt.
        """
        if not self._pending:
            return None
        lines = list(self._pending)
        self._pending.clear()
        return lambda: append_private(self._path, msgspec.json.Encoder().encode_lines(lines))
