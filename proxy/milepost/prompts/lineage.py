"""Let a request that cannot be tokenised still match its conversation's earlier turns.

Tokenising fails when the engine's `/tokenize` is slow, or when a message holds half of a surrogate
pair. An estimate has other keys than the tokens had, so such a turn would look like a new
conversation: it would be sent to another slot, and prefilled whole. Its prompt is therefore the
last one that was made for its conversation, followed by an estimate of what has been added since.
"""

from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from milepost.core.prompt import Prompt
from milepost.dialects import SYSTEM_ROLES, Chat, Raw
from milepost.prompts.identity import Identity
from milepost.prompts.pieces import ByteCache
from milepost.prompts.reading import Reading, raw_bytes, raw_marks, serialised
from milepost.prompts.structural import Structural
from milepost_tokenizers.steps import Steps

_CACHE_BYTES = 16 << 20
_BOUNDARY_BYTES = 40


class _Earlier(NamedTuple):
    """The prompt of an earlier turn."""

    prompt: Prompt
    length: int  # in messages, or in bytes for a raw prompt
    digest: int = 0  # of a raw prompt's bytes
    user_starts: Sequence[int] = ()

    def weight(self) -> int:
        return 2 * len(self.prompt.keys) + _BOUNDARY_BYTES * len(self.prompt.boundaries)


class Lineage:
    """Recent prompts, each under the hash of its last message."""

    def __init__(self) -> None:
        self._recent = ByteCache(_CACHE_BYTES, _Earlier.weight)

    def remember(self, scope: bytes, reading: Reading, identity: Identity) -> None:
        """Keep a request's prompt for its conversation's later turns."""
        if not reading.message_hashes:
            return
        last_hash = reading.message_hashes[-1]
        request = reading.request
        prompt = identity.prompt
        if isinstance(request, Raw):
            data = raw_bytes(request)
            self._recent.put(last_hash, _Earlier(prompt, len(data), xxh3_64_intdigest(data)))
            return

        head, n_system = _head(scope, reading.settings, request)
        turn = _Earlier(prompt, len(request.messages), user_starts=identity.user_starts)
        self._recent.put((head, last_hash), turn)
        # The system prompt alone is for conversations that are yet to start.
        ends_at_user = prompt.system_end > 0 and request.messages[n_system]["role"] == "user"
        if ends_at_user and self._recent.get(head) is None:
            self._recent.put(head, _Earlier(prompt.cut(prompt.system_end), n_system))

    def continued(
        self,
        scope: bytes,
        reading: Reading,
        structural: Structural,
    ) -> Steps[Identity | None]:
        """Return a request's identity by way of its latest known turn, or None if it has none."""
        request = reading.request
        hashes = reading.message_hashes
        if isinstance(request, Raw):
            return (yield from self._continued_raw(request, hashes, structural))

        head, _ = _head(scope, reading.settings, request)
        latest_first = [(head, message_hash) for message_hash in reversed(hashes)]
        earlier = next(filter(None, map(self._recent.get, [*latest_first, head])), None)
        if earlier is None or earlier.length > len(request.messages):
            return None
        prompt, added_starts = yield from structural.extend(earlier.prompt, request, earlier.length)
        user_starts = [*earlier.user_starts, *added_starts]
        return Identity(prompt, hashes, media=request.media, user_starts=user_starts)

    def _continued_raw(
        self,
        request: Raw,
        hashes: Sequence[int],
        structural: Structural,
    ) -> Steps[Identity | None]:
        """Key a raw prompt as the longest recent one that it starts with, plus its new text."""
        data = raw_bytes(request)
        marks = list(zip(raw_marks(len(data)), hashes, strict=True))
        for mark, mark_hash in reversed(marks):
            earlier = self._recent.get(mark_hash)
            if earlier is None:
                continue
            start = earlier.prompt
            covered = earlier.length
            agrees_only_to_mark = xxh3_64_intdigest(data[:covered]) != earlier.digest
            if agrees_only_to_mark:
                start = start.cut(start.tokens * mark // covered)
                covered = mark
            prompt = yield from structural.extend_raw(start, data[covered:])
            return Identity(prompt, hashes, media=request.media)
        return None


def _head(scope: bytes, settings: int, chat: Chat) -> tuple[int, int]:
    """Return a hash of the start that message hashes leave out, and how many messages that is."""
    n_system = 0
    while n_system < len(chat.messages) and chat.messages[n_system]["role"] in SYSTEM_ROLES:
        n_system += 1
    return xxh3_64_intdigest(scope + serialised(chat.messages[:n_system]), seed=settings), n_system
