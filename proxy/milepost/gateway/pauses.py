"""The turns after which a user may pause, and the work that `prefilling` has under way on them."""

import asyncio
from dataclasses import dataclass, field

from cachetools import TTLCache

from milepost.core.request import RoutingRequest
from milepost.dialects import Dialect
from milepost.fleet.crashes import Process
from milepost.fleet.pools import Backend, Pool
from milepost.scheduler.next_turn import Guesses

MAX_TURN_BYTES = 8 << 20
MAX_KEPT_BYTES = 32 << 20
TURN_OVERHEAD_BYTES = 4096
TURN_TIMEOUT = 600.0  # seconds for which a turn waits for its engine to fall idle


@dataclass(slots=True, eq=False)
class Turn:
    """A request that has been answered. It holds text, so it stays in memory and is never shown."""

    request: RoutingRequest = field(repr=False)
    dialect: Dialect
    body: bytes = field(repr=False)
    response: bytes = field(repr=False)
    streamed: bool
    output_tokens: int
    pool: Pool
    backend: Backend
    process: Process
    is_begun: bool = False  # its guess has been noted, and found worth prefilling

    @property
    def chain(self) -> int:
        """Return the id of the turn's conversation."""
        return self.request.prompt.chain

    def size(self) -> int:
        """Return roughly how many bytes the turn keeps in memory."""
        return len(self.body) + len(self.response) + TURN_OVERHEAD_BYTES


class Pauses:
    """Each conversation's latest turn, until it has been dealt with or the next request comes."""

    def __init__(self) -> None:
        self.guesses = Guesses()
        self.workers: dict[Backend, asyncio.Task[None]] = {}
        self.steps: dict[int, asyncio.Task[bool]] = {}  # by chain
        self._turns: TTLCache[int, Turn] = TTLCache(
            MAX_KEPT_BYTES, TURN_TIMEOUT, getsizeof=Turn.size
        )

    def keep(self, turn: Turn) -> None:
        """Keep a turn as its conversation's latest, unless it is too large."""
        if turn.size() <= MAX_TURN_BYTES:
            self._turns[turn.chain] = turn

    def holds(self, turn: Turn) -> bool:
        """Tell whether a turn is still kept, as its conversation's latest."""
        return self._turns.get(turn.chain) is turn

    def forget(self, turn: Turn) -> None:
        """Forget a turn, but not a later one of its conversation."""
        if self.holds(turn):
            del self._turns[turn.chain]

    def latest_on(self, backend: Backend) -> Turn | None:
        """Return the most recent of the turns that a backend served, or None if none is kept."""
        self._turns.expire()
        turns = [turn for turn in self._turns.values() if turn.backend is backend]
        return max(turns, key=lambda turn: turn.request.arrived, default=None)

    async def give_way(self, request: RoutingRequest) -> None:
        """End the work on a conversation that has sent a request.

        The request waits for the step in its slot, which is work that it needs. It would otherwise
        take that slot for busy, and might start afresh in another.
        """
        if not self.workers and not self.guesses:
            return
        chain = request.prompt.chain
        self._turns.pop(chain, None)
        self.guesses.judge(request)
        if step := self.steps.get(chain):
            await asyncio.wait([step])

    async def wait_for_steps(self) -> None:
        """Wait for the steps under way, since only a slot known to be idle can be saved."""
        if self.steps:
            await asyncio.wait(self.steps.values())

    async def close(self) -> None:
        """Forget every turn, stop the workers, and wait for their last steps."""
        self._turns.clear()
        workers = list(self.workers.values())
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
        await self.wait_for_steps()
