"""The last turn of each recent conversation, against which the next is judged."""

from collections import OrderedDict, deque
from collections.abc import Iterable

from milepost.insight.causes import Diagnosis, Served, diagnose
from milepost.insight.tally import Record, Tally

MOST_RECORDS = 1000
MOST_TURNS = 4096
MOST_WEIGHT = 1_000_000  # blocks and messages, over all the turns
MESSAGE_WEIGHT = 8  # a message's hash and boundary take this many blocks' memory


class History:
    def __init__(self) -> None:
        self.records: deque[Record] = deque(maxlen=MOST_RECORDS)
        self.tally = Tally()
        self.turns: OrderedDict[int, Served] = OrderedDict()  # by tip
        self.cleared: dict[str, float] = {}  # when each backend last lost its cache
        self._openings: dict[int, int] = {}  # the latest tip, by the first message
        self._weight = 0

    def judge(self, turn: Served, cached: int, predicted: int, slack: int) -> Diagnosis:
        """Explains a turn, which then becomes its conversation's last."""
        last_message_hash = next((key for key in reversed(turn.message_hashes) if key in self.turns), None)
        last = self._forget(last_message_hash) if last_message_hash is not None else self._branched_from(turn)
        restarted = last is not None and self.cleared.get(last.backend, 0.0) > last.at
        self.remember(turn)
        return diagnose(turn, last, cached, predicted, slack, restarted)

    def add(self, record: Record, rate: float | None) -> None:
        self.records.append(record)
        self.tally.add(record, rate)

    def displace(self, request: str, backend: str, evicted: Iterable[int], unseated: Iterable[int]) -> None:
        for last_message_hash in unseated:
            if (turn := self.turns.get(last_message_hash)) and turn.backend == backend:
                turn.unseated_by = request
        for last_message_hash in evicted:
            if (turn := self.turns.get(last_message_hash)) and turn.backend == backend:
                turn.evicted_by = request

    def remember(self, turn: Served) -> None:
        if not turn.message_hashes:
            return
        last_message_hash = turn.message_hashes[-1]
        if last_message_hash in self.turns:
            self._forget(last_message_hash)
        self.turns[last_message_hash], self._openings[turn.message_hashes[0]] = turn, last_message_hash
        self._weight += _weight(turn)
        while len(self.turns) > MOST_TURNS or (self._weight > MOST_WEIGHT and len(self.turns) > 1):
            self._forget(next(iter(self.turns)))

    def _branched_from(self, turn: Served) -> Served | None:
        """Many conversations open with the same words, so a branch must share more than those."""
        last = self.turns.get(self._openings.get(turn.message_hashes[0], 0)) if len(turn.message_hashes) > 1 else None
        return last if last and last.message_hashes[1:2] and last.message_hashes[1] == turn.message_hashes[1] else None

    def _forget(self, last_message_hash: int) -> Served:
        turn = self.turns.pop(last_message_hash)
        self._weight -= _weight(turn)
        if self._openings.get(turn.message_hashes[0]) == last_message_hash:
            del self._openings[turn.message_hashes[0]]
        return turn


def _weight(turn: Served) -> int:
    return len(turn.prompt.ends) + MESSAGE_WEIGHT * len(turn.message_hashes)
