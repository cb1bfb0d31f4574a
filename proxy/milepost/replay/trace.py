"""Read a trace: Mooncake's requests, kv-cache-tester's recordings, or what `serve --record` wrote."""

import gzip
import random
import zlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct
from xxhash import xxh3_64_intdigest, xxh32_digest

from milepost.config.mistakes import ConfigError
from milepost.core.prompt import KEY_BYTES, Prompt
from milepost.insight.recorded import VERSION, Recorded
from milepost.routing.threads import Turn

MOONCAKE_BLOCK = 512
HEADER_TOKENS = 4  # that open a reply, after the last message
BOMS = {b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Seconds = Annotated[float, Meta(ge=0, le=1e13)]


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    at: float
    prompt: Prompt
    turn: Turn
    out: int
    session: int = 0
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
    model: str = ""
    hash_ids: list[int] = []
    api_time: Seconds | None = None
    requests: "list[_Item] | None" = None  # of a sub-agent
    tool_tokens: Count = 0
    system_tokens: Count = 0


class _Recording(Struct):
    block_size: Annotated[int, Meta(gt=0, le=65_536)]
    requests: list[_Item]
    tool_tokens: Count = 0
    system_tokens: Count = 0


class _Lineage(NamedTuple):
    message_hashes: tuple[int, ...] = ()
    ends: tuple[int, ...] = ()


@dataclass(slots=True)
class _Messages:
    """These traces show no messages, so each request's new blocks stand for one."""

    _lineages: dict[int, _Lineage] = field(default_factory=dict)  # by the id of a request's last whole block

    def shape(self, scope: str, ids: Sequence[int], ends: list[int], root: int, settled: int) -> tuple[Prompt, Turn]:
        names = [xxh3_64_intdigest(f"{scope}/{each}".encode()) for each in ids]
        own = [name for name, end in zip(names, ends, strict=True) if root < end <= settled] or names[-1:]
        before = next((self._lineages[name] for name in reversed(own) if name in self._lineages), _Lineage())
        if own and own[-1] not in self._lineages:
            before = self._lineages[own[-1]] = _Lineage((*before.message_hashes, own[-1]), (*before.ends, settled))
        keys = xxh32_digest(scope.encode()) + b"".join((name & 0xFFFFFFFF).to_bytes(KEY_BYTES) for name in names)
        root, opening = min(root, settled), min([*before.ends[:1], settled])
        boundaries = [end for end in (root, *before.ends[:-1]) if 0 < end < settled]
        prompt = Prompt(keys, array("I", [0, *ends]), root, opening, settled, boundaries)
        return prompt, Turn(before.message_hashes, chain=prompt.chain)


def read_trace(paths: Sequence[Path]) -> list[Request]:
    """Raises Mistake, with the number of the line."""
    requests: list[Request] = []
    messages, tips, sessions = _Messages(), dict[int, Request](), 0
    for path in paths:
        for number, line in _lines(path):
            try:
                fields = msgspec.json.decode(line, type=dict[str, Any])
                if "requests" in fields:
                    requests += _recording(msgspec.convert(fields, _Recording, strict=False), sessions := sessions + 1)
                elif "milepost" in fields:
                    requests.append(_recorded(fields, line, tips))
                else:
                    requests.append(_mooncake(msgspec.convert(fields, _Mooncake, strict=False), messages))
            except (ValueError, OverflowError, RecursionError) as error:
                raise ConfigError(f"{path}, line {number}: {error}") from None
    if not requests:
        raise ConfigError(f"{paths[0]} holds no requests")
    first = min((request.at for request in requests if not request.session), default=0.0)
    return _moved(requests, [0.0 if request.session else -first for request in requests])


def half(requests: Sequence[Request], which: str) -> list[Request]:
    """Alternate recordings, or, in a trace without any, the earlier or the later requests."""
    first = which == "first"
    if any(request.session for request in requests):
        return [request for request in requests if request.session % 2 == first]
    middle = len(requests) // 2
    kept = requests[:middle] if first else requests[middle:]
    return _moved(kept, [-kept[0].at] * len(kept)) if kept else []


def staggered(requests: Sequence[Request], copies: int, spread: float, seed: int = 1) -> list[Request]:
    """Recordings all begin at 0, so each is given a seeded start. Copies share no cache with each other."""
    rng, sessions = random.Random(seed), sorted({request.session for request in requests})
    every: list[Request] = []
    for copy in range(copies):
        starts = {session: rng.uniform(0, spread) if session or copy else 0.0 for session in sessions}
        every += _moved(requests, [starts[request.session] for request in requests], copy)
    return sorted(every, key=lambda request: request.at)


def _moved(requests: Sequence[Request], shifts: Sequence[float], copy: int = 0) -> list[Request]:
    moved: dict[Request, Request] = {}
    for request, shift in zip(requests, shifts, strict=True):
        prompt, turn = request.prompt, request.turn
        if copy:
            prompt = replace(prompt, keys=xxh32_digest(prompt.keys[:KEY_BYTES], seed=copy) + prompt.keys[KEY_BYTES:])
            label = turn.label and turn.label ^ copy
            turn = Turn([key ^ copy for key in turn.message_hashes], label, turn.side, prompt.chain)
        after = moved.get(request.after) if request.after else None
        moved[request] = replace(request, at=request.at + shift, prompt=prompt, turn=turn, after=after)
    return list(moved.values())


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    text = data.decode(BOMS.get(data[:2], "utf-8"), errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    stripped = (line.strip().lstrip("\ufeff") for line in text.split("\n"))
    return ((number, line) for number, line in enumerate(stripped, 1) if line)


def _mooncake(line: _Mooncake, messages: _Messages) -> Request:
    tokens, ids = line.input_length, line.hash_ids
    if not tokens or len(ids) != -(-tokens // MOONCAKE_BLOCK):
        raise ValueError(f"{len(ids)} hash_ids cannot cover {tokens} tokens in blocks of {MOONCAKE_BLOCK}")
    ends = [min(MOONCAKE_BLOCK * (number + 1), tokens) for number in range(len(ids))]
    whole = tokens - tokens % MOONCAKE_BLOCK
    prompt, turn = messages.shape("", ids, ends, MOONCAKE_BLOCK, whole if whole > MOONCAKE_BLOCK else tokens)
    return Request(line.timestamp / 1000, prompt, turn, line.output_length)


def _recording(recording: _Recording, session: int) -> list[Request]:
    """An agent waits for each answer, and then thinks for as long as it did. A partial last block is left out."""
    block, messages, requests = recording.block_size, _Messages(), []

    def lane(items: Sequence[_Item], root: int, start: float, after: Request | None, ended: float) -> None:
        for item in items:
            if item.requests is not None:
                lane(item.requests, item.tool_tokens + item.system_tokens, start + item.t, after, ended)
                continue
            if not item.tokens or abs(len(item.hash_ids) * block - item.tokens) > block:
                raise ValueError(f"{len(item.hash_ids)} hash_ids cannot cover {item.tokens} tokens")
            settled = len(item.hash_ids) * block
            ends = [*range(block, settled + 1, block), settled + HEADER_TOKENS]
            prompt, turn = messages.shape(str(session), [*item.hash_ids, -1], ends, root - root % block, settled)
            at = start + item.t
            after = Request(at, prompt, turn, item.out, session, after, max(at - ended, 0.0))
            ended = at + (item.api_time or 0.0)
            requests.append(after)

    lane(recording.requests, recording.tool_tokens + recording.system_tokens, 0.0, None, 0.0)
    return requests


def _recorded(fields: dict[str, Any], line: str, tips: dict[int, Request]) -> Request:
    if fields["milepost"] != VERSION:
        raise ValueError(f"this release reads version {VERSION} of the trace")
    recorded = msgspec.json.decode(line, type=Recorded)
    if not (0 <= recorded.t <= 1e13 and 0 <= recorded.out < 2**31 and (prompt := recorded.prompt()).tokens):
        raise ValueError("its time or a length is out of range")
    turn = Turn(recorded.outline, recorded.label, recorded.side, prompt.chain)
    after = next((tips[key] for key in reversed(turn.message_hashes) if key in tips), None)
    request = tips[turn.last_message_hash] = Request(recorded.t, prompt, turn, recorded.out, after=after)
    return request
