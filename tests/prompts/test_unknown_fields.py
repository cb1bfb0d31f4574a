"""Every field that a client sends counts towards a prompt's keys, unless it is known to make no difference."""

import copy

import pytest
from xxhash import xxh3_64_hexdigest

from milepost.dialects import ROUTED
from rig.tool_loops import Loop
from tests.support.conversations import BODIES, CHAT, MESSAGES, RESPONSES, prose, talk

CHAT_PATH, MESSAGES_PATH, RESPONSES_PATH = "/v1/chat/completions", "/v1/messages", "/v1/responses"
OLLAMA_CALL = {"function": {"name": "f", "arguments": {"a": 1}}}
ALL_BODIES = {
    **BODIES,
    "/completion": {"prompt": {"prompt_string": "Once"}},
    "/infill": {"input_prefix": "a", "input_suffix": "z", "input_extra": [{"filename": "f", "text": "x"}]},
    "/api/generate": {"prompt": "Hi", "system": "Rules", "options": {"num_ctx": 4096}},
    "/api/chat": {
        "messages": [
            {"role": "user", "content": "Hi", "images": ["AAAA"]},
            {"role": "assistant", "content": "", "thinking": "Hm", "tool_calls": [OLLAMA_CALL]},
            {"role": "tool", "content": "Done", "tool_name": "f"},
        ],
        "options": {"num_ctx": 4096},
    },
}


def changed(path, *edits):
    """The path's sample body, with fields added at each place, which is a path of names and indices."""
    body = copy.deepcopy(ALL_BODIES[path])
    for place, fields in edits:
        holder = body
        for step in filter(None, place.split(".")):
            holder = holder[int(step)] if step.isdigit() else holder.setdefault(step, {})
        holder.update(fields)
    return body


@pytest.fixture(params=["estimate", "hf"])
async def identifier(request, load):
    return await load(request.param)


async def with_each_value(identifier, path, place):
    bodies = [changed(path, (place, {"novel": value})) for value in (None, "a", "b", "a")]
    absent, one, other, again = [await identifier.identify(ROUTED[path], body) for body in bodies]
    assert (one.prompt.keys, one.exact, one.pieces) == (again.prompt.keys, False, ())
    assert one.prompt.common(absent.prompt) <= one.prompt.common(other.prompt)
    return one.prompt, other.prompt


@pytest.mark.parametrize(
    ("path", "place"),
    [
        *((path, "") for path in ALL_BODIES),
        *((CHAT_PATH, place) for place in ("tools.0", "tools.0.function")),
        *((MESSAGES_PATH, place) for place in ("tools.0", "output_config", "thinking", "extra_params")),
        *((RESPONSES_PATH, place) for place in ("tools.0", "reasoning", "text", "extra_params")),
        ("/completion", "prompt"),
        ("/infill", "input_extra.0"),
        ("/api/chat", "options"),
        ("/api/generate", "options"),
    ],
)
async def test_an_unknown_field_outside_the_messages_counts_from_the_start(identifier, path, place):
    one, other = await with_each_value(identifier, path, place)
    assert one.keys[:4] != other.keys[:4]


@pytest.mark.parametrize(
    ("path", "place", "from_end"),  # which of the prompt's boundaries starts that message
    [
        (CHAT_PATH, "messages.1", 6),
        (CHAT_PATH, "messages.2.tool_calls.0", 5),
        (CHAT_PATH, "messages.2.tool_calls.0.function", 5),
        (CHAT_PATH, "messages.3", 4),
        (CHAT_PATH, "messages.5.content.1", 2),
        (MESSAGES_PATH, "system.0", 7),
        (MESSAGES_PATH, "messages.0", 6),
        (MESSAGES_PATH, "messages.1.content.0", 5),
        (MESSAGES_PATH, "messages.1.content.1", 5),
        (MESSAGES_PATH, "messages.2", 4),
        (MESSAGES_PATH, "messages.2.content.0", 4),
        (MESSAGES_PATH, "messages.4.content.1", 2),
        (RESPONSES_PATH, "input.0", 6),
        (RESPONSES_PATH, "input.1", 5),
        (RESPONSES_PATH, "input.2", 5),
        (RESPONSES_PATH, "input.3", 4),
        (RESPONSES_PATH, "input.4.content.0", 3),
        ("/api/chat", "messages.1.tool_calls.0.function", 3),
        ("/api/chat", "messages.2", 2),
    ],
)
async def test_an_unknown_field_in_a_message_counts_from_that_message(identifier, path, place, from_end):
    one, other = await with_each_value(identifier, path, place)
    assert 0 <= one.common(other) - one.boundaries[-from_end] <= 5


@pytest.mark.parametrize("inside_result", [False, True])
async def test_a_block_of_an_unknown_kind_counts(identifier, inside_result):
    async def prompt(data, **marks):
        blocks = [{"type": "hologram", "data": data, **marks}]
        content = [{"type": "tool_result", "tool_use_id": "c", "content": blocks}] if inside_result else blocks
        return (await identifier.identify(MESSAGES, {"messages": [{"role": "user", "content": content}]})).prompt.keys

    assert await prompt("a") == await prompt("a", cache_control={"type": "ephemeral"}) != await prompt("b")


@pytest.mark.parametrize("tool", [{"type": "hologram"}, {"type": "web_search"}])
async def test_a_tool_that_another_engine_may_render_counts(identifier, tool):
    one, other = [await identifier.identify(RESPONSES, {"input": "Hi", "tools": tools}) for tools in ([], [tool])]
    assert (one.prompt.common(other.prompt), other.exact) == (0, False)


@pytest.mark.parametrize("path", [MESSAGES_PATH, RESPONSES_PATH])
async def test_adapters_in_extra_params_share_nothing(identifier, path):
    adapters = [[{"id": 0, "scale": scale}] for scale in (1.0, 0.5)]
    edits = [("", {}), *((place, {"lora": lora}) for place in ("", "extra_params") for lora in adapters)]
    identities = [await identifier.identify(ROUTED[path], changed(path, edit)) for edit in edits]
    assert len({identity.prompt.keys[:4] for identity in identities}) == len(edits)
    assert len({identity.message_hashes[0] for identity in identities}) == len(edits)
    assert len({identity.exact for identity in identities}) == 1


@pytest.mark.real
@pytest.mark.parametrize("special", [True, False], ids=["special", "plain"])
@pytest.mark.parametrize("template", ["google-gemma-4-31B-it", "openai-gpt-oss-120b", "Qwen3.5-4B"])
async def test_a_field_on_every_message_costs_a_tool_loop_nothing(load, with_template, template, special):
    identifier, loop = await load(with_template(template, special)), Loop.made_up(4, "seed", 200, 200)

    async def turn(done, last=None, **fields):
        body = loop.body("chat", done)
        body["messages"] = [{**message, **fields} for message in body["messages"]]
        body["messages"][-1] |= last or {}
        return (await identifier.identify(CHAT, body)).prompt

    for done in range(1, 5):
        usual = (await turn(done)).common(await turn(done - 1))
        before, after = await turn(done - 1, novel=1), await turn(done, novel=1)
        assert after.common(before) == usual
        assert usual <= after.common(await turn(done, {"novel": 2}, novel=1)) < after.tokens - 190
    assert identifier.failures == 0


async def test_a_turn_that_cannot_be_tokenised_matches_only_turns_with_the_same_unknown_fields(load):
    identifier = await load("hf")

    async def prompt(*texts, top=1, own=1):
        body = talk(prose("a", 200), *texts, novel=top)
        body["messages"][1]["novel"] = own
        return (await identifier.identify(CHAT, body)).prompt

    first, failing = await prompt(), ("Yes.", "a\ud83d")
    shared = [(await prompt(*failing, **fields)).common(first) for fields in ({}, {"own": 2}, {"top": 2})]
    assert shared == [first.tokens, first.system_end, 0]


MARK = {"cache_control": {"type": "ephemeral"}}
SAMPLING = {"model": "tiny", "temperature": 0.3, "top_k": 4, "stream": True, "id_slot": 1, "cache_prompt": True}
# Each body has all that its clients are known to add without changing the prompt.
DRESSED = {
    CHAT_PATH: (
        ("", {**SAMPLING, "user": "u", "stream_options": {"include_usage": True}, "tool_choice": "auto"}),
        ("", {"strata_checkpoint": False, "response_format": {"type": "text"}, "lora": [{"id": 0, "scale": 1}]}),
        ("messages.2", {"refusal": None, "annotations": [], "audio": None, "function_call": None}),
        ("messages.2.tool_calls.0", {"index": 0}),
        ("messages.5.content.1", MARK),
        ("tools.0", MARK),
    ),
    MESSAGES_PATH: (
        ("", {**SAMPLING, "metadata": {"user_id": "u"}, "context_management": {"edits": []}, "stop_sequences": ["x"]}),
        ("extra_params", {"seed": 1, "cache_prompt": False, "lora": []}),
        ("messages.1.content.1", {"caller": {"type": "direct"}}),
        ("messages.2.content.0", {"is_error": False, **MARK}),
        ("messages.4.content.0", {"citations": None}),
        ("tools.0", {"type": "custom", "defer_loading": False, "eager_input_streaming": True, **MARK}),
    ),
    RESPONSES_PATH: (
        ("", {**SAMPLING, "store": False, "include": ["x"], "prompt_cache_key": "k", "client_metadata": {"turn": "1"}}),
        ("", {"reasoning": {"effort": "low", "summary": "auto"}, "text": {"verbosity": "low"}}),
        ("input.1", {"id": "rs_1", "encrypted_content": "x"}),
        ("input.2", {"id": "fc_1", "status": "completed", "namespace": "weather"}),
        ("input.4", {"id": "msg_1", "status": "completed", "phase": "final_answer"}),
        ("input.4.content.0", {"annotations": [], "logprobs": []}),
    ),
    "/v1/completions": (("", {**SAMPLING, "echo": False, "n": 1, "cache_salt": "s"}),),
    "/completion": (("", {"n_predict": 1, "n_probs": 2, "samplers": ["top_k"]}),),
    "/infill": (("", {"n_indent": 4, "t_max_predict_ms": 500}), ("input_extra.0", {"time": [1, 2]})),
    "/api/generate": (("", {"keep_alive": "5m", "format": "json"}), ("options", {"num_predict": 1, "seed": 1})),
    "/api/chat": (("", {"stream": False, "think": True}), ("messages.1.tool_calls.0.function", {"index": 0})),
}
# What commit ee8edc4 gave for those bodies. The files that it saved are found by these keys.
RELEASED = {
    "estimate": [
        "b44bff4fe5d6ded6",
        "96016275e6643b77",
        "f8b921dfbb58c8bc",
        "62bf9f0895d2738c",
        "60e005b7b8bf1f48",
        "be8f5f0d94fd98f3",
        "3072e601e1e2dc38",
        "6d395d9dd13e88aa",
    ],
    "hf": [
        "120047b07cc6b3bc",
        "a86923aff36e4045",
        "6cca1366b25dfd65",
        "0e6cdc0f46bdb231",
        "8d429fb380e6558c",
        "927ba3e74a608bb8",
        "e5f0d70fd0152384",
        "bc46e39604671fad",
    ],
}


async def digests(identifier):
    identities = [await identifier.identify(ROUTED[path], changed(path, *edits)) for path, edits in DRESSED.items()]
    return [xxh3_64_hexdigest(each.prompt.keys + repr(list(each.message_hashes)).encode()) for each in identities]


async def test_fields_that_make_no_difference_leave_the_keys_of_the_last_release(identifier):
    assert await digests(identifier) == RELEASED[identifier.mode]
