"""Holds recent prompts by conversation, so that a request which cannot be tokenised still matches earlier turns."""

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


class _Earlier(NamedTuple):
    prompt: Prompt
    length: int  # in messages, or in bytes if raw
    digest: int = 0  # of those bytes
    user_starts: Sequence[int] = ()

    def weight(self) -> int:
        return 2 * len(self.prompt.keys) + 40 * len(self.prompt.boundaries)


class Lineage:
    def __init__(self) -> None:
        self._recent = ByteCache(_CACHE_BYTES, _Earlier.weight)

    def remember(self, scope: bytes, reading: Reading, identity: Identity) -> None:
        prompt, request, hashes = identity.prompt, reading.request, reading.message_hashes
        if not hashes:
            return
        if isinstance(request, Raw):
            data = raw_bytes(request)
            self._recent.put(hashes[-1], _Earlier(prompt, len(data), xxh3_64_intdigest(data)))
            return
        head, systems = _head(scope, reading.settings, request)
        self._recent.put((head, hashes[-1]), _Earlier(prompt, len(request.messages), user_starts=identity.user_starts))
        # The system prompt alone is for conversations that are yet to start.
        if prompt.system_end and request.messages[systems]["role"] == "user" and self._recent.get(head) is None:
            self._recent.put(head, _Earlier(prompt.cut(prompt.system_end), systems))

    def continued(self, scope: bytes, reading: Reading, structural: Structural) -> Steps[Identity | None]:
        """Returns the latest remembered turn of this conversation, with an estimate of what has been added since."""
        request, hashes = reading.request, reading.message_hashes
        if isinstance(request, Raw):
            raw = yield from self._continued_raw(raw_bytes(request), hashes, structural)
            return Identity(raw, hashes, media=request.media) if raw else None
        head, _ = _head(scope, reading.settings, request)
        keys = [*((head, link) for link in reversed(hashes)), head]
        earlier = next(filter(None, map(self._recent.get, keys)), None)
        if earlier is None or earlier.length > len(request.messages):
            return None
        prompt, added = yield from structural.extend(earlier.prompt, request, earlier.length)
        return Identity(prompt, hashes, media=request.media, user_starts=[*earlier.user_starts, *added])

    def _continued_raw(self, data: bytes, hashes: Sequence[int], structural: Structural) -> Steps[Prompt | None]:
        for mark, link in reversed(list(zip(raw_marks(len(data)), hashes, strict=True))):
            if earlier := self._recent.get(link):
                prompt, covered = earlier.prompt, earlier.length
                if xxh3_64_intdigest(data[:covered]) != earlier.digest:  # the two are known to agree only to the mark
                    prompt, covered = prompt.cut(prompt.tokens * mark // covered), mark
                return (yield from structural.extend_raw(prompt, data[covered:]))
        return None


def _head(scope: bytes, settings: int, chat: Chat) -> tuple[int, int]:
    """Returns a hash of what the message hashes leave out at the start, and how many messages that covers."""
    systems = 0
    while systems < len(chat.messages) and chat.messages[systems]["role"] in SYSTEM_ROLES:
        systems += 1
    return xxh3_64_intdigest(scope + serialised(chat.messages[:systems]), seed=settings), systems
