"""What Milepost learns from a stream that an engine opens before it prefills."""

import asyncio

import pytest

from tests.support.client import until
from tests.support.scripted import Scripted, proxying, sending
from tests.support.wire import message_events, response_events

PREFILL_SECONDS = 20.0
PROMPT = "word " * 4_000
STREAMS = {
    "/v1/messages": ({"messages": [{"role": "user", "content": PROMPT}]}, message_events("Hi")),
    "/v1/responses": ({"input": PROMPT}, response_events("Hi", "resp_1")),
}


@pytest.mark.parametrize("path", STREAMS)
async def test_the_rate_and_the_first_token_are_timed_to_the_first_output(path):
    fields, (opening, *rest) = STREAMS[path]
    prefilled = asyncio.Event()
    async with proxying(server := Scripted()) as milepost:
        context = milepost.proxy.context
        clock = context.clock
        server.then(sending(opening, prefilled, *rest))
        async with milepost.open({"model": "mock", "stream": True, **fields}, path) as response:
            await response.content.readany()
            object.__setattr__(context, "clock", lambda: clock() + PREFILL_SECONDS)
            prefilled.set()
            await response.read()
        ledger = context.state.ledger
        await until(lambda: ledger.history.records)

        (record,) = ledger.history.records
        assert record.first_token >= PREFILL_SECONDS
        assert ledger.backends["X"].prefill_rate <= record.tokens / PREFILL_SECONDS


@pytest.mark.parametrize("path", STREAMS)
async def test_a_stream_that_is_left_before_any_output_has_no_first_token(path):
    fields, (opening, *_) = STREAMS[path]
    async with proxying(server := Scripted()) as milepost:
        server.then(sending(opening, asyncio.Event()))
        async with milepost.open({"model": "mock", "stream": True, **fields}, path) as response:
            await response.content.readany()
        ledger = milepost.proxy.context.state.ledger
        await until(lambda: not ledger.leases)

        assert all(record.first_token is None for record in ledger.history.records)
        assert ledger.backends["X"].prefill_rate is None
