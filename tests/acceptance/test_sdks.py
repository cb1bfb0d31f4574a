"""The official SDKs, through a real `milepost serve`, to real llama-servers."""

from dataclasses import dataclass
from typing import Any

import anthropic
import openai
import pytest

SYSTEM = "You are the desk of a small railway. Look up each train before you answer. " * 20
QUESTION = "When does the night train leave Zürich?"
FOLLOW_UP = {"role": "user", "content": "And when does it arrive?"}
TOOL = {"name": "timetable", "description": "Look up a train."}
SCHEMA = {"type": "object", "properties": {"station": {"type": "string"}}, "required": ["station"]}
CALL = {"name": "timetable", "arguments": '{"station": "Zürich"}'}
RESULT = "21:40 from platform 7"
REPLY_TOKENS = 6


@dataclass
class Answer:
    text: str
    prompt_tokens: int
    cached_tokens: int
    headers: Any


def openai_client(url):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


async def choices_answer(endpoint, text_of, stream, **request):
    """Chat and completions differ only in where a choice keeps its text."""
    if stream:
        request |= {"stream": True, "stream_options": {"include_usage": True}}
    raw = await endpoint.with_raw_response.create(model="tiny", max_tokens=REPLY_TOKENS, temperature=0, **request)
    pieces = [chunk async for chunk in raw.parse()] if stream else [raw.parse()]
    text = "".join(text_of(choice) or "" for piece in pieces for choice in piece.choices)
    usage = pieces[-1].usage
    return Answer(text, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, raw.headers)


async def chat(url, stream, later=()):
    history = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": [{"type": "text", "text": QUESTION}]},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "call_1", "type": "function", "function": CALL}]},
        {"role": "tool", "tool_call_id": "call_1", "content": RESULT},
    ]
    async with openai_client(url) as client:
        return await choices_answer(
            client.chat.completions,
            lambda choice: (choice.delta if stream else choice.message).content,
            stream,
            messages=[*history, *later],
            tools=[{"type": "function", "function": {**TOOL, "parameters": SCHEMA}}],
        )


async def completions(url, stream, later=()):
    prompt = f"{SYSTEM}\n{QUESTION}\nAnswer:" + "".join(f"{message['content']}\n" for message in later)
    async with openai_client(url) as client:
        return await choices_answer(client.completions, lambda choice: choice.text, stream, prompt=prompt)


async def responses(url, stream, later=()):
    history = [
        {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
        {"type": "function_call", "call_id": "call_1", **CALL},
        {"type": "function_call_output", "call_id": "call_1", "output": RESULT},
    ]
    async with openai_client(url) as client:
        raw = await client.responses.with_raw_response.create(
            model="tiny",
            instructions=SYSTEM,
            input=[*history, *({"type": "message", **message} for message in later)],
            tools=[{"type": "function", **TOOL, "parameters": SCHEMA}],
            max_output_tokens=REPLY_TOKENS,
            temperature=0,
            stream=stream,
        )
        if stream:
            events = [event async for event in raw.parse()]
            text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
            usage = events[-1].response.usage
        else:
            text, usage = raw.parse().output_text, raw.parse().usage
    return Answer(text, usage.input_tokens, usage.input_tokens_details.cached_tokens, raw.headers)


async def messages(url, stream, later=()):
    use = {"type": "tool_use", "id": "toolu_1", "name": "timetable", "input": {"station": "Zürich"}}
    history = [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": [{"type": "text", "text": "Let me look."}, use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": RESULT}]},
    ]
    request = {
        "model": "tiny",
        "system": [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}],
        "messages": [*history, *later],
        "tools": [{**TOOL, "input_schema": SCHEMA}],
        "max_tokens": REPLY_TOKENS,
        "extra_body": {"temperature": 0},
    }
    async with anthropic.AsyncAnthropic(base_url=url, api_key="unused", max_retries=0) as client:
        if stream:
            async with client.messages.stream(**request) as events:
                message, headers = await events.get_final_message(), events.response.headers
        else:
            raw = await client.messages.with_raw_response.create(**request)
            message, headers = await raw.parse(), raw.headers
    # This dialect leaves the cached tokens out of `input_tokens`.
    cached = message.usage.cache_read_input_tokens
    return Answer(message.content[0].text, message.usage.input_tokens + cached, cached, headers)


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's view of completions, which local engines still serve
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("sdk_call", [chat, completions, responses, messages])
async def test_an_sdk_s_conversation_gets_the_direct_answer_an_exact_count_and_a_cache_hit(
    milepost, llama, sdk_call, stream
):
    direct = await sdk_call((await llama("hybrid", "-np", "2")).url, stream)

    first = await sdk_call(milepost.url, stream)
    assert len(first.text.split()) == REPLY_TOKENS
    assert (first.text, first.prompt_tokens) == (direct.text, direct.prompt_tokens)
    assert int(first.headers["x-milepost-prompt-tokens"]) == first.prompt_tokens
    assert int(first.headers["x-milepost-predicted-reuse"]) == first.cached_tokens == 0

    second = await sdk_call(milepost.url, stream, later=[{"role": "assistant", "content": first.text}, FOLLOW_UP])
    assert int(second.headers["x-milepost-prompt-tokens"]) == second.prompt_tokens
    assert second.headers["x-milepost-backend"] == first.headers["x-milepost-backend"]
    assert second.cached_tokens >= 0.95 * first.prompt_tokens
    assert int(second.headers["x-milepost-predicted-reuse"]) == pytest.approx(second.cached_tokens, rel=0.05)


async def test_the_fleet_lists_its_model_once(milepost):
    async with openai_client(milepost.url) as client:
        assert [model.id async for model in client.models.list()] == ["tiny"]


async def test_the_engines_refusal_reaches_the_sdk_as_its_own_error(milepost):
    async with openai_client(milepost.url) as client:
        with pytest.raises(openai.BadRequestError) as refusal:
            await client.chat.completions.create(model="tiny", messages=[{"role": "user", "content": " far" * 20_000}])
    assert refusal.value.type == "exceed_context_size_error"
