"""What a person knows a conversation by: its client, when it began and how far it has got.

A `Prompt.chain` covers the system prompt, so a client that changes that starts a new chain. The
conversation goes on under the id that it began with, which is its first chain.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from milepost.core.request import RoutingRequest

MAX_CONVERSATIONS = 4096
MAX_CHAINS = 64  # of one conversation, besides its first
PINNED_CHAINS = 2  # the latest may not have been saved yet, or may be a side request's


@dataclass(slots=True)
class Conversation:
    """One conversation, with no text of it."""

    id: int
    started: float
    last_used: float
    client: str = ""
    model: str = ""
    tenant: str = ""
    turns: int = 0
    tokens: int = 0  # of its latest prompt
    side: bool = False  # its client has marked each request as a title, a summary or the like
    chains: tuple[int, ...] = ()  # the latest last

    @property
    def all_chains(self) -> set[int]:
        """Return every chain that it is known by."""
        return {self.id, *self.chains}


class Conversations:
    """The latest conversations, found by any of their chains."""

    def __init__(self) -> None:
        self._by_id = OrderedDict[int, Conversation]()  # the least recently used first
        self._by_chain: dict[int, Conversation] = {}

    def __iter__(self) -> Iterator[Conversation]:
        return iter(self._by_id.values())

    def get(self, chain: int) -> Conversation | None:
        """Return the conversation that a chain belongs to, if it is known."""
        return self._by_chain.get(chain)

    def id_of(self, chain: int) -> int:
        """Return the id of a chain's conversation. An unknown chain is its own."""
        if conversation := self._by_chain.get(chain):
            return conversation.id
        return chain

    def chains_of(self, chain: int) -> set[int]:
        """Return a chain, with all the others of its conversation."""
        if conversation := self._by_chain.get(chain):
            return conversation.all_chains
        return {chain}

    def chains_to_pin(self, chain: int) -> tuple[int, ...]:
        """Return the chains that a pin on this one's conversation should keep."""
        if conversation := self._by_chain.get(chain):
            return conversation.chains[-PINNED_CHAINS:]
        return (chain,)

    def note(self, request: RoutingRequest, chain: int, follows: int | None, now: float) -> int:
        """Count a served turn of a `chain`, and return its conversation's id.

        `follows` is the chain of the turn before, if that is known.
        """
        conversation = self._by_chain.get(chain)
        if conversation is None and follows is not None:
            conversation = self._by_chain.get(follows)
        if conversation is None:
            conversation = Conversation(chain, request.arrived, now, side=True, chains=(chain,))
            self.add(conversation)
        elif conversation.chains[-1] != chain:
            self._move_to_chain(conversation, chain)

        origin = request.origin
        conversation.last_used = now
        conversation.client = origin.client or conversation.client
        conversation.model = request.model
        conversation.tenant = origin.tenant
        conversation.turns += 1
        conversation.tokens = request.prompt.tokens
        conversation.side = conversation.side and origin.side
        self._by_id.move_to_end(conversation.id)
        return conversation.id

    def add(self, conversation: Conversation) -> None:
        """Take in a conversation as the latest, and forget the oldest if there are too many."""
        self.forget(conversation.id)
        self._by_id[conversation.id] = conversation
        for chain in conversation.all_chains:
            self._by_chain[chain] = conversation
        if len(self._by_id) > MAX_CONVERSATIONS:
            self.forget(next(iter(self._by_id)))

    def forget(self, chain: int) -> None:
        """Forget the conversation that a chain belongs to."""
        if conversation := self._by_chain.get(chain):
            del self._by_id[conversation.id]
            for known in conversation.all_chains:
                self._by_chain.pop(known, None)

    def _move_to_chain(self, conversation: Conversation, chain: int) -> None:
        others = [known for known in conversation.chains if known != chain]
        if len(others) >= MAX_CHAINS:
            oldest = others.pop(0)
            if oldest != conversation.id:
                self._by_chain.pop(oldest, None)
        conversation.chains = (*others, chain)
        self._by_chain[chain] = conversation
