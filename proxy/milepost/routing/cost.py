"""The price of an offer, in seconds."""

from collections.abc import Sequence

from milepost.cache.entry import Entry
from milepost.cache.mirror import Offer
from milepost.core.prompt import Prompt
from milepost.core.value import value
from milepost.routing.standing import Queue, Standing
from milepost.routing.threads import Threads

BRANCHED = 0.3  # a branch is more often an edit, after which nobody returns, than a fork
SCRUB_TOKENS = 64  # what a scrub costs, and the least loss that is worth a slot of one's own
SPARED = 0.25  # of that loss, at most, is what a slot of one's own may still cost others
NEWCOMER_RETURNS = 0.9
SHARED_DECODE = 0.02  # each running request slows a reply by about this much
SEATED_HASTE = 0.3  # waiting at home delays one request; reading again stalls all, and pushes others out
LONGEST_SHARE = 0.005  # seconds; long replies must not outweigh the wait for a first token
BATCH_SEATS = 4  # conversations that a batching server takes before it counts as crowded
MOST_CROWDING = 2.0  # an overloaded backend ends few requests, and must not look empty for that


@value()
class Cost:
    wait: float = 0.0
    read: float = 0.0
    displaced: float = 0.0
    crowding: float = 0.0
    files: float = 0.0  # saving and restoring
    haste: float = 1.0  # what a second of waiting counts for

    @property
    def total(self) -> float:
        return self.wait * self.haste + self.read + self.displaced + self.crowding + self.files


def is_kin(entry: Entry | None, prompt: Prompt) -> bool:
    """Whether they are one conversation, and not just two with the same system prompt."""
    return entry is not None and entry.common(prompt) >= max(entry.prompt.first_turn_end, entry.prompt.system_end + 1)


def has_seat(standing: Standing, queue: Queue) -> bool:
    return standing.seats is None or standing.seated + queue.count < standing.seats


def wait_seconds(standing: Standing, offer: Offer, queue: Queue, now: float) -> float:
    seated, reply = standing.seated, standing.speed.reply_seconds
    behind = standing.backlog(now)
    if offer.after is not None and offer.after in standing.running:
        behind = max(behind, standing.running[offer.after].seconds_left(reply, now))
    elif standing.seats and seated >= standing.seats:
        behind = max(behind, min(each.seconds_left(reply, now) for each in standing.running.values() if each.seated))
    return behind + queue.seconds + seated * min(reply * SHARED_DECODE, LONGEST_SHARE)


def displaced_tokens(offer: Offer, prompt: Prompt, parent: int | None, threads: Threads, now: float) -> float:
    """Tokens that other conversations are expected to read again."""
    return sum(
        loss.tokens
        * threads.chance(loss.entry.last_message_hash, now)
        * (BRANCHED if is_kin(loss.entry, prompt) else 1.0)
        for loss in offer.losses
        if loss.entry.last_message_hash != parent
    )


def with_own_slot(offers: Sequence[Offer], displaced: Sequence[float], returning: bool) -> list[float]:
    """Credit an offer with the system prompt that it reads in order to give a conversation a slot of its own.

    Two conversations that share a slot for its system prompt overwrite each other on every turn, whereas reading that
    prompt a second time is paid once. A new conversation may never return, so it is credited only for an empty slot.
    """
    sharing = min((tokens for offer, tokens in zip(offers, displaced, strict=True) if not offer.root_gain), default=0.0)
    credited = []
    for offer, tokens in zip(offers, displaced, strict=True):
        share = 0.0
        if sharing >= SCRUB_TOKENS and tokens <= sharing * SPARED:
            share = 1.0 if returning else 0.0 if offer.leaving else NEWCOMER_RETURNS
        credited.append(tokens - share * offer.root_gain)
    return credited


def crowd(standing: Standing, threads: Threads) -> float:
    """Conversations for each seat, with one more added."""
    return (max(threads.residents(standing.name), standing.seated) + 1) / (standing.seats or BATCH_SEATS)


def crowding_tokens(unread: int, unread_at_quietest: int, here: float, quietest: float, batches: bool) -> float:
    """What a new conversation pays for joining a backend that is full while another is quieter.

    Agents pause between turns, so load is often nil at each decision, and a shared system prompt would draw
    them all to one backend. Reading it on a second is paid once; the queues and evictions would go on.
    """
    if here <= max(quietest, 1.0):
        return 0.0
    ratio = min(here / quietest, MOST_CROWDING)
    # With room for everyone, only the pull of the shared prompt has to be undone.
    return max((unread_at_quietest - unread) * ratio if batches else unread_at_quietest * ratio - unread, 0.0)
