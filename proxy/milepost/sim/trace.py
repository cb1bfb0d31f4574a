"""Read a trace, and select or multiply its requests.

A trace has one JSON object a line, in any of three formats: a request of Mooncake's, a whole
*recording* of one agent by kv-cache-tester, or a request that `milepost serve --record` wrote.
"""

import gzip
import io
import random
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import webencodings
from msgspec import Meta, Struct
from xxhash import xxh3_64_intdigest, xxh32_digest

from milepost.config.errors import ConfigError
from milepost.core.prompt import KEY_BYTES, Prompt
from milepost.insight.recorded import VERSION, Recorded

MOONCAKE_BLOCK = 512
HEADER_TOKENS = 4  # that open a reply, after the last message
HEADER_BLOCK_ID = -1
GZIP_MAGIC = b"\x1f\x8b"
COUNT_LIMIT = 2**31  # every count of tokens is below this
MAX_TIME = 1e13
FORMATS = (
    "a trace has one JSON object a line, "
    "in the format of `serve --record`, Mooncake or kv-cache-tester"
)

Count = Annotated[int, Meta(ge=0, lt=COUNT_LIMIT)]
Seconds = Annotated[float, Meta(ge=0, le=MAX_TIME)]


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    """One request of a trace, whatever format it came in."""

    at: float  # when it is sent, in seconds
    prompt: Prompt
    out: int  # output tokens
    message_hashes: Sequence[int] = ()
    label: int | None = None  # a hash of the client's id for its session
    side: bool = False  # the client marked it as a title, a summary or the like
    recording: int = 0  # the number of kv-cache-tester's recording, from 1
    after: "Request | None" = None  # it is sent only once this one has ended,
    pause: float | None = None  # and this long after; with None, no sooner than `at`


class _MooncakeLine(Struct):
    """One request in Mooncake's format."""

    timestamp: Seconds  # in milliseconds
    input_length: Count
    output_length: Count
    hash_ids: list[int]


class _Item(Struct):
    """One request in a recording of kv-cache-tester's or, if it has `requests`, a sub-agent."""

    t: Seconds  # since its agent started
    tokens: Count = msgspec.field(default=0, name="in")
    out: Count = 0
    hash_ids: list[int] = []
    api_time: Seconds | None = None  # how long its answer took
    requests: "list[_Item] | None" = None
    tool_tokens: Count = 0
    system_tokens: Count = 0


class _Recording(Struct):
    """One agent's session in kv-cache-tester's format."""

    block_size: Annotated[int, Meta(gt=0, le=65_536)]
    requests: list[_Item]
    hash_id_scope: str = "local"  # with "global", equal ids in two recordings are the same block
    tool_tokens: Count = 0
    system_tokens: Count = 0


class _PromptMaker:
    """Makes prompts out of block ids.

    Traces of block ids show no messages, so each request's new blocks stand for one message.
    """

    def __init__(self, scope: str) -> None:
        self._scope = scope  # prompts of different scopes share nothing
        # By the hash of a request's last block: the end of each of its messages, by their hashes.
        self._messages: dict[int, dict[int, int]] = {}

    def make(
        self, ids: Sequence[int], ends: list[int], *, system_end: int, last_end: int
    ) -> tuple[Prompt, list[int]]:
        """Return the prompt whose last message ends at `last_end`, and its messages' hashes."""
        hashes = [xxh3_64_intdigest(f"{self._scope}/{block_id}".encode()) for block_id in ids]
        message_blocks = [
            block for block, end in zip(hashes, ends, strict=True) if system_end < end <= last_end
        ]
        if not message_blocks:
            message_blocks = hashes[-1:]
        messages = self._messages_of(message_blocks, last_end)

        message_ends = list(messages.values())
        system_end = min(system_end, last_end)
        keys = b"".join((block & 0xFFFFFFFF).to_bytes(KEY_BYTES) for block in hashes)
        prompt = Prompt(
            keys=xxh32_digest(self._scope.encode()) + keys,
            ends=array("I", [0, *ends]),
            system_end=system_end,
            first_turn_end=min(message_ends[0], last_end),
            last_message_end=last_end,
            boundaries=[end for end in (system_end, *message_ends[:-1]) if 0 < end < last_end],
        )
        return prompt, list(messages)

    def _messages_of(self, blocks: Sequence[int], last_end: int) -> dict[int, int]:
        """Return a request's messages: those of the longest one that it extends, and a new one."""
        earlier: dict[int, int] = {}
        for block in reversed(blocks):
            if block in self._messages:
                earlier = self._messages[block]
                break
        last_block = blocks[-1]
        return self._messages.setdefault(last_block, earlier | {last_block: last_end})


class _LineReader:
    """Converts lines of any format to requests, and keeps what links a line to earlier ones."""

    def __init__(self) -> None:
        self._mooncake_prompts = _PromptMaker("")
        self._by_last_message: dict[int, Request] = {}
        self._n_recordings = 0

    def read(self, line: str) -> list[Request]:
        """Return the requests on one line."""
        fields = msgspec.json.decode(line, type=dict[str, Any])
        if "requests" in fields:
            self._n_recordings += 1
            recording = msgspec.convert(fields, _Recording, strict=False)
            return _from_recording(recording, self._n_recordings)
        if "milepost" in fields:
            return [_from_milepost(fields, self._by_last_message)]
        mooncake_line = msgspec.convert(fields, _MooncakeLine, strict=False)
        return [_from_mooncake(mooncake_line, self._mooncake_prompts)]


def read_trace(paths: Sequence[Path]) -> list[Request]:
    """Return the requests of all the files. A bad line raises ConfigError, with its number."""
    requests: list[Request] = []
    reader = _LineReader()
    for path in paths:
        for number, line in enumerate(io.StringIO(_read_text(path), newline=None), 1):
            if line.isspace():
                continue
            try:
                requests += reader.read(line)
            except msgspec.DecodeError as error:
                raise ConfigError(f"{path}, line {number}: {error}; {FORMATS}") from None
            except (ValueError, OverflowError, RecursionError) as error:
                raise ConfigError(f"{path}, line {number}: {error}") from None
    if not requests:
        raise ConfigError(f"{paths[0]} holds no requests")

    # Recordings start at 0 already. The other requests are moved so that their first does too.
    first = min((request.at for request in requests if not request.recording), default=0.0)
    shifts = [0.0 if request.recording else -first for request in requests]
    return _shifted(requests, shifts)


def half(requests: Sequence[Request], which: str) -> list[Request]:
    """Return the "first" or the "second" half of a trace.

    That is every other recording or, in a trace without any, the earlier or the later requests.
    """
    wants_first = which == "first"
    if any(request.recording for request in requests):
        if wants_first:
            return [request for request in requests if request.recording % 2 == 1]
        return [request for request in requests if request.recording % 2 == 0]

    middle = len(requests) // 2
    if wants_first:
        kept = requests[:middle]
    else:
        kept = requests[middle:]
    if not kept:
        return []
    return _shifted(kept, [-kept[0].at] * len(kept))


def staggered(
    requests: Sequence[Request], copies: int, spread: float, seed: int = 1
) -> list[Request]:
    """Return copies of a trace, in order of time, that share no cache with each other.

    Recordings all begin at 0, so each gets a seeded start within `spread` seconds. Requests outside
    any recording move together, and in the first copy not at all.
    """
    rng = random.Random(seed)
    recordings = sorted({request.recording for request in requests})
    all_copies: list[Request] = []
    for copy in range(copies):
        starts = dict.fromkeys(recordings, 0.0)
        for recording in recordings:
            if recording or copy:
                starts[recording] = rng.uniform(0, spread)
        all_copies += _shifted(requests, [starts[request.recording] for request in requests], copy)
    return sorted(all_copies, key=lambda request: request.at)


def _shifted(requests: Sequence[Request], shifts: Sequence[float], copy: int = 0) -> list[Request]:
    """Return the requests, each moved in time by its shift.

    A copy other than 0 also gets hashes of its own.
    """
    shifted: dict[Request, Request] = {}  # by the original
    for request, shift in zip(requests, shifts, strict=True):
        prompt = request.prompt
        if copy:  # a prompt whose first key differs shares nothing
            first_key = xxh32_digest(prompt.keys[:KEY_BYTES], seed=copy)
            prompt = replace(prompt, keys=first_key + prompt.keys[KEY_BYTES:])
        label = request.label
        if label:
            label ^= copy
        after = None
        if request.after:
            after = shifted.get(request.after)
        shifted[request] = replace(
            request,
            at=request.at + shift,
            prompt=prompt,
            message_hashes=[message_hash ^ copy for message_hash in request.message_hashes],
            label=label,
            after=after,
        )
    return list(shifted.values())


def _read_text(path: Path) -> str:
    """Return the text of a file, which may be gzipped. It is UTF-8 unless a BOM says otherwise."""
    try:
        data = path.read_bytes()
        if data.startswith(GZIP_MAGIC):
            data = gzip.decompress(data)
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        raise ConfigError(f"cannot read {path}: {error}; save it as UTF-8") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror or error}") from None
    except (EOFError, zlib.error) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    return str(text)


def _from_mooncake(line: _MooncakeLine, prompts: _PromptMaker) -> Request:
    """Convert one of Mooncake's requests. Its first block is taken for the system prompt."""
    tokens = line.input_length
    ids = line.hash_ids
    n_blocks = (tokens + MOONCAKE_BLOCK - 1) // MOONCAKE_BLOCK
    if not tokens or len(ids) != n_blocks:
        raise ValueError(
            f"{len(ids)} hash_ids cannot cover {tokens} tokens in blocks of {MOONCAKE_BLOCK}"
        )
    ends = [min(MOONCAKE_BLOCK * (number + 1), tokens) for number in range(n_blocks)]
    last_end = tokens - tokens % MOONCAKE_BLOCK  # the end of the last whole block
    if last_end <= MOONCAKE_BLOCK:  # which would leave no message after the system prompt
        last_end = tokens
    prompt, hashes = prompts.make(ids, ends, system_end=MOONCAKE_BLOCK, last_end=last_end)
    return Request(line.timestamp / 1000, prompt, line.output_length, message_hashes=hashes)


def _from_recording(recording: _Recording, number: int) -> list[Request]:
    """Convert a recording. Its agent waits for each answer, and then pauses as long as it did."""
    block_size = recording.block_size
    scope = str(number)
    if recording.hash_id_scope == "global":
        scope = f"global/{block_size}"
    prompts = _PromptMaker(scope)
    requests: list[Request] = []

    def add_agent(
        agent: _Recording | _Item, *, start: float, previous: Request | None, previous_end: float
    ) -> None:
        """Add an agent's requests, the first of which follows `previous`."""
        system_end = (agent.tool_tokens + agent.system_tokens) // block_size * block_size
        for item in agent.requests or ():
            at = start + item.t
            if item.requests is not None:  # a sub-agent, which runs beside its parent
                add_agent(item, start=at, previous=previous, previous_end=previous_end)
                continue
            prompt, hashes = _item_prompt(item, prompts, block_size, system_end)
            request = Request(
                at,
                prompt,
                item.out,
                message_hashes=hashes,
                recording=number,
                after=previous,
                pause=max(at - previous_end, 0.0),
            )
            requests.append(request)
            previous = request
            previous_end = at + (item.api_time or 0.0)

    add_agent(recording, start=0.0, previous=None, previous_end=0.0)
    return requests


def _item_prompt(
    item: _Item, prompts: _PromptMaker, block_size: int, system_end: int
) -> tuple[Prompt, list[int]]:
    """Return the prompt of a request in a recording, and its messages' hashes."""
    last_end = len(item.hash_ids) * block_size  # a partial last block is left out
    if not item.tokens or abs(last_end - item.tokens) > block_size:
        raise ValueError(f"{len(item.hash_ids)} hash_ids cannot cover {item.tokens} tokens")
    ids = [*item.hash_ids, HEADER_BLOCK_ID]
    ends = [*range(block_size, last_end + 1, block_size), last_end + HEADER_TOKENS]
    return prompts.make(ids, ends, system_end=system_end, last_end=last_end)


def _from_milepost(fields: dict[str, Any], by_last_message: dict[int, Request]) -> Request:
    """Convert a line of `serve --record`, to be sent after the request that it continues."""
    if fields["milepost"] != VERSION:
        raise ValueError(f"this release reads version {VERSION} of the trace")
    line = msgspec.convert(fields, Recorded)
    prompt = line.prompt()
    hashes = line.outline
    is_in_range = 0 <= line.t <= MAX_TIME and 0 <= line.out < COUNT_LIMIT
    if not is_in_range or not prompt.tokens:
        raise ValueError("its time or a length is out of range")

    after = None
    for message_hash in reversed(hashes):
        if message_hash in by_last_message:
            after = by_last_message[message_hash]
            break
    request = Request(
        line.t,
        prompt,
        line.out,
        message_hashes=hashes,
        label=line.label,
        side=line.side,
        after=after,
    )
    if hashes:
        by_last_message[hashes[-1]] = request
    return request
