"""Recent prompts by conversation, so that a request which cannot be tokenised still matches its earlier turns."""

from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from milepost.core.prompt import Prompt
from milepost.dialects import Chat, Raw
from milepost.dialects.request import SYSTEM_ROLES
from milepost.prompts.identity import Identity
from milepost.prompts.memory import Memory
from milepost.prompts.message_hashes import fingerprint, raw_bytes, raw_marks
from milepost.prompts.structural import Structural
from milepost_tokenizers.steps import Steps

_MEMORY_BYTES = 16 << 20


class _Earlier(NamedTuple):
    prompt: Prompt
    length: int  # in messages, or in bytes if raw
    digest: int = 0  # of those bytes
    user_starts: Sequence[int] = ()


class Lineage:
    def __init__(self) -> None:
        self._memory: Memory[_Earlier] = Memory(_MEMORY_BYTES)

    def remember(self, scope: bytes, request: Chat | Raw, identity: Identity) -> None:
        prompt, message_hashes = identity.prompt, identity.message_hashes
        if not message_hashes:
            return
        if isinstance(request, Raw):
            data = raw_bytes(request)
            self._put(message_hashes[-1], _Earlier(prompt, len(data), xxh3_64_intdigest(data)))
            return
        head, systems = _head(scope, request)
        self._put((head, message_hashes[-1]), _Earlier(prompt, len(request.messages), user_starts=identity.user_starts))
        if prompt.system_end and request.messages[systems]["role"] == "user":  # for conversations that are yet to start
            self._put(head, _Earlier(prompt.cut(prompt.system_end), systems))

    def continued(
        self, scope: bytes, request: Chat | Raw, message_hashes: Sequence[int], rest: Structural
    ) -> Steps[Identity | None]:
        """The latest remembered turn of this conversation, with an estimate of what has been added since."""
        if isinstance(request, Raw):
            raw = yield from self._continued_raw(raw_bytes(request), message_hashes, rest)
            return Identity(raw, message_hashes, media=request.media) if raw else None
        head, _ = _head(scope, request)
        earlier = self._memory.first([*((head, link) for link in reversed(message_hashes)), head])
        if earlier is None or earlier.length > len(request.messages):
            return None
        prompt, added = yield from rest.extend(earlier.prompt, request, earlier.length)
        return Identity(prompt, message_hashes, media=request.media, user_starts=[*earlier.user_starts, *added])

    def _continued_raw(self, data: bytes, message_hashes: Sequence[int], rest: Structural) -> Steps[Prompt | None]:
        for mark, link in reversed(list(zip(raw_marks(len(data)), message_hashes, strict=True))):
            if earlier := self._memory.get(link):
                if xxh3_64_intdigest(data[: earlier.length]) == earlier.digest:
                    return (yield from rest.extend_raw(earlier.prompt, data[earlier.length :]))
                return (
                    yield from rest.extend_raw(
                        earlier.prompt.cut(earlier.prompt.tokens * mark // earlier.length), data[mark:]
                    )
                )
        return None

    def _put(self, key: int | tuple[int, int], earlier: _Earlier) -> None:
        self._memory.put(key, earlier, 2 * len(earlier.prompt.keys) + 40 * len(earlier.prompt.boundaries))


def _head(scope: bytes, chat: Chat) -> tuple[int, int]:
    """A hash of what an outline leaves out at the start, and how many messages that covers."""
    others = (index for index, message in enumerate(chat.messages) if message["role"] not in SYSTEM_ROLES)
    systems = next(others, len(chat.messages))
    return fingerprint([scope.decode(), chat.tools, chat.options, chat.messages[:systems]]), systems
