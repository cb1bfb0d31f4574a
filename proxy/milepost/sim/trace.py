"""This module reads a trace: Mooncake's requests, kv-cache-tester's recordings, or what `serve --record` wrote."""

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
GZIP_MAGIC = b"\x1f\x8b"
FORMATS = "a trace has one JSON object a line, in the format of `serve --record`, Mooncake or kv-cache-tester"

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Seconds = Annotated[float, Meta(ge=0, le=1e13)]


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    at: float
    prompt: Prompt
    out: int  # output tokens
    message_hashes: Sequence[int] = ()
    label: int | None = None  # a hash of the client's id for its session
    side: bool = False  # the client marked it as a title, a summary or the like
    recording: int = 0  # the number of kv-cache-tester's recording, from 1
    after: "Request | None" = None  # it is sent only once this one has ended,
    pause: float | None = None  # and this long after; with None, no sooner than `at`


class _Mooncake(Struct):
    timestamp: Seconds
    input_length: Count
    output_length: Count
    hash_ids: list[int]


class _Item(Struct):
    t: Seconds
    tokens: Count = msgspec.field(default=0, name="in")
    out: Count = 0
    hash_ids: list[int] = []
    api_time: Seconds | None = None
    requests: "list[_Item] | None" = None  # of a sub-agent
    tool_tokens: Count = 0
    system_tokens: Count = 0


class _Recording(Struct):
    block_size: Annotated[int, Meta(gt=0, le=65_536)]
    requests: list[_Item]
    hash_id_scope: str = "local"  # with "global", equal ids in two recordings are the same block
    tool_tokens: Count = 0
    system_tokens: Count = 0


class _Prompts:
    """This makes prompts of block ids. Such traces show no messages, so each request's new blocks stand for one."""

    def __init__(self, scope: str) -> None:
        self._scope = scope  # prompts of different scopes share nothing
        self._messages: dict[int, dict[int, int]] = {}  # by a request's last block: its messages' hashes and ends

    def make(self, ids: Sequence[int], ends: list[int], *, system_end: int, last_end: int) -> tuple[Prompt, list[int]]:
        """Return the prompt whose last message ends at `last_end`, and the hashes of its messages."""
        hashes = [xxh3_64_intdigest(f"{self._scope}/{each}".encode()) for each in ids]
        own = [block for block, end in zip(hashes, ends, strict=True) if system_end < end <= last_end] or hashes[-1:]
        earlier = next((self._messages[block] for block in reversed(own) if block in self._messages), {})
        messages = self._messages.setdefault(own[-1], earlier | {own[-1]: last_end})
        system_end, message_ends = min(system_end, last_end), list(messages.values())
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


def read_trace(paths: Sequence[Path]) -> list[Request]:
    """Return the requests of all the files. A bad line raises ConfigError, with its number."""
    requests: list[Request] = []
    prompts, by_last_message, n_recordings = _Prompts(""), dict[int, Request](), 0
    for path in paths:
        for number, line in enumerate(io.StringIO(_read_text(path), newline=None), 1):
            if line.isspace():
                continue
            try:
                fields = msgspec.json.decode(line, type=dict[str, Any])
                if "requests" in fields:
                    n_recordings += 1
                    requests += _recording(msgspec.convert(fields, _Recording, strict=False), n_recordings)
                elif "milepost" in fields:
                    requests.append(_recorded(fields, by_last_message))
                else:
                    requests.append(_mooncake(msgspec.convert(fields, _Mooncake, strict=False), prompts))
            except msgspec.DecodeError as error:
                raise ConfigError(f"{path}, line {number}: {error}; {FORMATS}") from None
            except (ValueError, OverflowError, RecursionError) as error:
                raise ConfigError(f"{path}, line {number}: {error}") from None
    if not requests:
        raise ConfigError(f"{paths[0]} holds no requests")
    first = min((request.at for request in requests if not request.recording), default=0.0)
    return _moved(requests, [0.0 if request.recording else -first for request in requests])


def half(requests: Sequence[Request], which: str) -> list[Request]:
    """Return alternate recordings, or, in a trace without any, the earlier or the later requests."""
    first = which == "first"
    if any(request.recording for request in requests):
        return [request for request in requests if request.recording % 2 == first]
    middle = len(requests) // 2
    kept = requests[:middle] if first else requests[middle:]
    return _moved(kept, [-kept[0].at] * len(kept)) if kept else []


def staggered(requests: Sequence[Request], copies: int, spread: float, seed: int = 1) -> list[Request]:
    """Give each recording a seeded start, since they all begin at 0. Copies share no cache with each other."""
    rng, recordings = random.Random(seed), sorted({request.recording for request in requests})
    every: list[Request] = []
    for copy in range(copies):
        starts = {number: rng.uniform(0, spread) if number or copy else 0.0 for number in recordings}
        every += _moved(requests, [starts[request.recording] for request in requests], copy)
    return sorted(every, key=lambda request: request.at)


def _moved(requests: Sequence[Request], shifts: Sequence[float], copy: int = 0) -> list[Request]:
    """Shift the requests in time. A copy other than 0 also gets hashes of its own."""
    moved: dict[Request, Request] = {}
    for request, shift in zip(requests, shifts, strict=True):
        prompt, label = request.prompt, request.label and request.label ^ copy
        if copy:
            prompt = replace(prompt, keys=xxh32_digest(prompt.keys[:KEY_BYTES], seed=copy) + prompt.keys[KEY_BYTES:])
        renamed = replace(request, label=label, message_hashes=[each ^ copy for each in request.message_hashes])
        after = moved.get(request.after) if request.after else None
        moved[request] = replace(renamed, at=request.at + shift, prompt=prompt, after=after)
    return list(moved.values())


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(GZIP_MAGIC):
            data = gzip.decompress(data)
        return str(webencodings.decode(data, "utf-8", errors="strict")[0])
    except UnicodeDecodeError as error:
        raise ConfigError(f"cannot read {path}: {error}; save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _mooncake(line: _Mooncake, prompts: _Prompts) -> Request:
    """Convert one of Mooncake's requests. Its first block is taken for the system prompt."""
    tokens, ids = line.input_length, line.hash_ids
    if not tokens or len(ids) != -(-tokens // MOONCAKE_BLOCK):
        raise ValueError(f"{len(ids)} hash_ids cannot cover {tokens} tokens in blocks of {MOONCAKE_BLOCK}")
    ends = [min(MOONCAKE_BLOCK * (number + 1), tokens) for number in range(len(ids))]
    whole = tokens - tokens % MOONCAKE_BLOCK
    last_end = whole if whole > MOONCAKE_BLOCK else tokens
    prompt, hashes = prompts.make(ids, ends, system_end=MOONCAKE_BLOCK, last_end=last_end)
    return Request(line.timestamp / 1000, prompt, line.output_length, message_hashes=hashes)


def _recording(recording: _Recording, number: int) -> list[Request]:
    """Convert a recording. Its agent waits for each answer, and then pauses for as long as it did."""
    block, requests = recording.block_size, []
    prompts = _Prompts(f"global/{block}" if recording.hash_id_scope == "global" else str(number))

    def add_agent(agent: _Recording | _Item, *, start: float, after: Request | None, ended: float) -> None:
        system_end = (agent.tool_tokens + agent.system_tokens) // block * block
        for item in agent.requests or ():
            at = start + item.t
            if item.requests is not None:
                add_agent(item, start=at, after=after, ended=ended)
                continue
            last_end = len(item.hash_ids) * block  # a partial last block is left out
            if not item.tokens or abs(last_end - item.tokens) > block:
                raise ValueError(f"{len(item.hash_ids)} hash_ids cannot cover {item.tokens} tokens")
            ends = [*range(block, last_end + 1, block), last_end + HEADER_TOKENS]
            prompt, hashes = prompts.make([*item.hash_ids, -1], ends, system_end=system_end, last_end=last_end)
            pause, ended = max(at - ended, 0.0), at + (item.api_time or 0.0)
            after = Request(at, prompt, item.out, message_hashes=hashes, recording=number, after=after, pause=pause)
            requests.append(after)

    add_agent(recording, start=0.0, after=None, ended=0.0)
    return requests


def _recorded(fields: dict[str, Any], by_last_message: dict[int, Request]) -> Request:
    """Convert a line of `serve --record`. It is sent after the request whose messages it continues."""
    if fields["milepost"] != VERSION:
        raise ValueError(f"this release reads version {VERSION} of the trace")
    line = msgspec.convert(fields, Recorded)
    prompt, hashes = line.prompt(), line.outline
    if not (0 <= line.t <= 1e13 and 0 <= line.out < 2**31 and prompt.tokens):
        raise ValueError("its time or a length is out of range")
    after = next((by_last_message[each] for each in reversed(hashes) if each in by_last_message), None)
    request = Request(line.t, prompt, line.out, message_hashes=hashes, label=line.label, side=line.side, after=after)
    if hashes:
        by_last_message[hashes[-1]] = request
    return request
