"""Read a backend's answer chunk by chunk, and note what each chunk shows."""

import aiohttp

from milepost.dialects import ReplyWatcher
from milepost.dialects.stream_usage import UsageFilter
from milepost.engines.client import NETWORK_ERRORS
from milepost.gateway import counting, prefilling
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange
from milepost.gateway.pauses import MAX_TURN_BYTES
from milepost.state.changes import ResponseStored

EVENT_STREAM = "text/event-stream"
STREAM_TYPES = (EVENT_STREAM, "application/x-ndjson")
PING = b":"  # llama.cpp's HTTP thread sends this, whether or not its work goes on


def content_type(upstream: aiohttp.ClientResponse) -> str:
    """Return an answer's media type, in lower case and without its parameters."""
    media_type, _, _ = upstream.headers.get("Content-Type", "").partition(";")
    return media_type.strip().lower()


def is_uncompressed(upstream: aiohttp.ClientResponse) -> bool:
    """Tell whether an answer's body can be read as it comes."""
    return upstream.headers.get("Content-Encoding", "identity").lower() == "identity"


def start_receiving(
    context: Context, exchange: Exchange, attempt: Attempt, upstream: aiohttp.ClientResponse
) -> None:
    """Decide from an answer's headers whether its usage is read, and whether a copy is kept."""
    received = attempt.received
    received.streamed = content_type(upstream) in STREAM_TYPES
    if exchange.dialect and upstream.status == 200 and is_uncompressed(upstream):
        received.watcher = ReplyWatcher(exchange.dialect, received.streamed)
        if prefilling.wants_response(context, exchange, attempt):
            received.copy = bytearray()
        if attempt.outgoing.hides_usage and content_type(upstream) == EVENT_STREAM:
            received.usage_filter = UsageFilter()


async def next_chunk(
    context: Context, exchange: Exchange, attempt: Attempt, upstream: aiohttp.ClientResponse
) -> bytes:
    """Return the next bytes for an answer's client, or none once it has ended or broken off."""
    usage_filter = attempt.received.usage_filter
    while True:
        chunk = await _read_chunk(context, exchange, attempt, upstream)
        if usage_filter is None:
            return chunk
        for_client = usage_filter.feed(chunk, is_last=not chunk)
        if for_client or not chunk:
            return for_client


async def _read_chunk(
    context: Context, exchange: Exchange, attempt: Attempt, upstream: aiohttp.ClientResponse
) -> bytes:
    """Return an answer's next bytes, which are noted before the client can act on them."""
    received = attempt.received
    try:
        chunk = await upstream.content.readany()
    except NETWORK_ERRORS:
        received.broken = True
        return b""
    if chunk.strip() != PING:
        attempt.heard = attempt.backend.client.clock.now
    now = context.clock()
    if unprime := attempt.outgoing.unprime:
        chunk = unprime(chunk)
    if chunk and received.first_byte is None:
        received.first_byte = now
        counting.answer_began(context, exchange, attempt)
    if received.copy is not None:
        received.copy += chunk
        if len(received.copy) > MAX_TURN_BYTES:
            received.copy = None

    watcher = received.watcher
    if watcher is None:
        return chunk
    watcher.feed(chunk, now)
    if received.streamed:
        attempt.lease.streamed_events += _count_events(chunk, upstream)
        lease = context.state.ledger.leases.get(attempt.lease.ticket)  # with Redis, a copy
        if lease:  # its output takes up room in a shared KV pool
            lease.streamed_events = attempt.lease.streamed_events
    if upstream.content.at_eof():
        received.reply = watcher.close()
    else:
        received.reply = watcher.reply
    if not received.id_is_recorded:
        _record_id(context, exchange, attempt)
    return chunk


def _count_events(chunk: bytes, upstream: aiohttp.ClientResponse) -> int:
    """Count the events in a chunk of a stream. In Ollama's, each line is one."""
    if upstream.content_type == EVENT_STREAM:
        return chunk.count(b"data: ")
    return chunk.count(b"\n")


def _record_id(context: Context, exchange: Exchange, attempt: Attempt) -> None:
    """Record which backend has an answer, if a later request may name that by its id."""
    reply = attempt.received.reply
    name = reply.response_id
    if not name and exchange.fields.get("reasoning_control"):
        name = reply.completion_id
    if name:
        attempt.received.id_is_recorded = True
        context.state.record(ResponseStored(name, attempt.backend.name, *exchange.caller.account))
