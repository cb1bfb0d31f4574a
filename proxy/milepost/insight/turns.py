"""Each session's last turn, which its next is compared with to find the cause of a miss."""

from collections import OrderedDict
from collections.abc import Container, Iterator

from milepost.core.prompt import KEY_BYTES
from milepost.insight.causes import Served, system_differs

MAX_TURNS = 4096
MAX_SET_ASIDE = 64
MAX_WEIGHT = 1_000_000  # the memory of all the turns, counted in blocks of their prompts
MESSAGE_WEIGHT = 8  # a message's hash and boundary take this many blocks' memory
# A system prompt that is older than this may have another date without any client being at fault.
MAX_SIMILAR_AGE = 3600.0


class Turns:
    """The sessions' last turns. A turn's *key* is the hash of its last message.

    Those hashes leave out the system prompt, so that a turn is found although that has changed.
    Two programs that both open with "hello" therefore have one key, and the earlier one's turn is
    *set aside* until its own next turn comes.
    """

    def __init__(self) -> None:
        self._turns = OrderedDict[int, Served]()  # by key, the oldest first
        self._set_aside = OrderedDict[tuple[int, int], Served]()  # by first message and `_author`
        # The key of the latest turn with each first message, and of that with each `_author`.
        self._by_first_message: dict[int, int] = {}
        self._by_author: dict[int, int] = {}
        self._weight = 0  # of all the turns

    def __iter__(self) -> Iterator[Served]:
        """Yield the turns in the order in which `add` would take them back, the oldest first."""
        yield from self._set_aside.values()
        yield from self._turns.values()

    def get(self, key: int) -> Served | None:
        """Return the turn with this key, if there is one."""
        return self._turns.get(key)

    def take_last(self, turn: Served) -> Served | None:
        """Return the turn that this one follows, and forget it unless this one only branches."""
        hashes = turn.message_hashes
        key = next((key for key in reversed(hashes) if key in self._turns), None)
        is_at_most_first_message = key is None or key == hashes[0]
        if self._set_aside and hashes and is_at_most_first_message:
            own_opening = self._set_aside.pop((hashes[0], _author(turn)), None)
            if own_opening:
                return own_opening
        if key is None:
            last = self._branched_from(turn)
        else:
            last = self._turns[key]
        if last is None or not _is_same_conversation(turn, last):
            return None
        if key is not None:
            self._forget(key)
        return last

    def similar_to(self, turn: Served) -> Served | None:
        """Return the client's latest recent turn with this system prompt, dates apart."""
        similar = self._turns.get(self._by_author.get(_author(turn), 0))
        if similar is None or turn.at - similar.at > MAX_SIMILAR_AGE:
            return None
        return similar

    def add(self, turn: Served) -> None:
        """Keep a turn as its session's last, and forget the oldest turns if there are too many."""
        if not turn.message_hashes:
            return
        key = turn.message_hashes[-1]
        author = _author(turn)
        if key in self._turns:
            self._set_aside_if_another(self._forget(key), author)
        self._turns[key] = turn
        self._by_first_message[turn.message_hashes[0]] = key
        self._by_author[author] = key
        self._weight += weight(turn)
        while self._is_overfull():
            self._forget(next(iter(self._turns)))

    def forget_chains(self, chains: Container[int]) -> None:
        """Forget the turns whose `Prompt.chain` is among these."""
        for key, turn in list(self._turns.items()):
            if turn.prompt.chain in chains:
                self._forget(key)
        for opening, turn in list(self._set_aside.items()):
            if turn.prompt.chain in chains:
                del self._set_aside[opening]

    def _set_aside_if_another(self, replaced: Served, new_author: int) -> None:
        author = _author(replaced)
        if len(replaced.message_hashes) > 1 or author == new_author:
            return
        self._set_aside[replaced.message_hashes[0], author] = replaced
        if len(self._set_aside) > MAX_SET_ASIDE:
            self._set_aside.popitem(last=False)

    def _is_overfull(self) -> bool:
        """Tell whether a turn must go. The latest one stays, however much it weighs."""
        if len(self._turns) > MAX_TURNS:
            return True
        return self._weight > MAX_WEIGHT and len(self._turns) > 1

    def _branched_from(self, turn: Served) -> Served | None:
        """Find the last turn of a session whose history this turn has edited or cut short.

        Many sessions open with the same words, so the two must share their second message too.
        """
        hashes = turn.message_hashes
        if len(hashes) < 2:
            return None
        last = self._turns.get(self._by_first_message.get(hashes[0], 0))
        if last is None or len(last.message_hashes) < 2:
            return None
        if last.message_hashes[1] != hashes[1]:
            return None
        return last

    def _forget(self, key: int) -> Served:
        turn = self._turns.pop(key)
        self._weight -= weight(turn)
        first_message = turn.message_hashes[0]
        if self._by_first_message.get(first_message) == key:
            del self._by_first_message[first_message]
        author = _author(turn)
        if self._by_author.get(author) == key:
            del self._by_author[author]
        return turn


def weight(turn: Served) -> int:
    """Return the memory that a turn takes, counted in blocks."""
    return len(turn.prompt.ends) + MESSAGE_WEIGHT * len(turn.message_hashes)


def _author(turn: Served) -> int:
    """Return a hash of who wrote a turn: its model and tenant, client and undated system prompt."""
    scope = turn.prompt.keys[:KEY_BYTES]
    if turn.traits is None:
        return hash((scope, turn.client))
    return hash((scope, turn.client, turn.traits.system.undated))


def _is_same_conversation(turn: Served, last: Served) -> bool:
    """Tell whether two turns with messages in common are of one conversation.

    Under another system prompt, that takes the same client and more than an equal first message.
    """
    if not system_differs(turn, last) or _author(turn) == _author(last):
        return True
    return turn.client == last.client and len(turn.message_hashes) > 1
