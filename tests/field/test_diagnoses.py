"""Each reported miss gets its cause, and a recurring one its fix."""

import asyncio
import json
import random

import pytest

from milepost.config import Tenant
from rig.engines import PagedCache, VllmEngine, template
from rig.simulated import rigged
from tests.field.cache_misses import chain, entries, llama, milepost, say, text, tool_round
from tests.field.test_cache_misses_displacement import flattened, forty_turns
from tests.field.test_cache_misses_prediction import tool_loop_then_a_human_message
from tests.support.admin import admin, findings, latest

LINE = "x-anthropic-billing-header: cc_version=2.1.90.{}; cc_entrypoint=cli;{}"


def system(content):
    return {"role": "system", "content": content}


def tool(name):
    schema = {"type": "object", "properties": {"zebra": {"type": "string"}, "ant": {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "description": text(300, name), "parameters": schema}}


async def why(fleet):
    request = await latest(fleet)
    return request["cause"], request["part"], request["pattern"]


async def test_a_first_turn_is_new_and_its_next_is_a_hit():
    async with milepost(llama()) as fleet:
        chat = fleet.chat("chat")
        await chat.turn(2000)
        assert await why(fleet) == ("new_conversation", None, None)
        await chat.turn(5000)
        assert await why(fleet) == (None, None, None)


@pytest.mark.parametrize(
    "lines", [("a1b", " cch=11111;", "a1b", " cch=22222;"), ("a1b", "", "c2d", "")], ids=["cch", "suffix"]
)
@pytest.mark.parametrize("repairs", [(), ("attribution-line",)])
async def test_a_changing_attribution_line_is_named_and_can_be_repaired(lines, repairs):
    quoted = LINE.format("zzz", " cch=99999;")
    rest = [say("user", 2000, "task"), *tool_round(10, "file")]
    rest[-1]["content"] = quoted
    async with milepost(llama(), llama(), repairs=repairs) as fleet:
        first = await fleet.send([system(LINE.format(*lines[:2]) + text(3000, "rules")), *rest])
        forwarded = json.loads(fleet.engines[first.backend].last_body)["messages"]
        second = await fleet.send(
            [system(LINE.format(*lines[2:]) + text(3000, "rules")), *rest, say("user", 50, "more")]
        )
        again = json.loads(fleet.engines[second.backend].last_body)["messages"]

        assert (second.backend, second.foreseen, again[-2]["content"]) == (first.backend, True, quoted)
        assert (again[0] == forwarded[0]) == second.reuses(first) == bool(repairs)
        assert await why(fleet) == ((None,) * 3 if repairs else ("prompt_changed", "messages[0]", "attribution_line"))
        assert repairs or "--repair attribution-line" in (await latest(fleet))["fix"]


async def test_hoisted_system_messages_draw_a_warning_that_names_the_client_s_setting(monkeypatch, log):
    hoisting = "{% for m in messages if m.role == 'system' %}{{ m.content }}\n{% endfor %}"
    hoisting += (
        "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    )
    monkeypatch.setattr(template, "CHAT_TEMPLATE", hoisting)
    async with milepost(llama()) as fleet:
        messages = [say("system", 3000, "rules"), say("user", 500, "task")]
        for turn in range(5):
            messages += [
                *tool_round(1000, f"file {turn}"),
                system(f"<total_tokens>{9 - turn} tokens left</total_tokens>"),
            ]
            answer = await fleet.send(messages)
        assert answer.cached < 3200
        assert json.loads(fleet.engines["X"].last_body)["messages"] == messages
        assert list(await findings(fleet)) == ["system_hoisted"]
    (warning,) = [record for record in log if "fix" in record]
    assert "system messages" in warning["event"]
    assert "CLAUDE_CODE_TOTAL_TOKENS_REMINDER=off" in warning["fix"]


@pytest.mark.parametrize("kind", ["attention", "hybrid"])
@pytest.mark.parametrize("dates", [("2026-03-01", "2026-03-02"), ("Sat Feb 28 2026", "Sun Mar 01 2026")])
async def test_a_new_date_points_at_the_first_message(kind, dates):
    async with milepost(llama(kind)) as fleet:
        chat = fleet.chat("owl", system(f"{text(2000, 'rules')}\nToday's date: {dates[0]}\n{text(900, 'more')}"))
        for _ in range(5):
            await chat.turn()
        chat.messages[0] = system(chat.messages[0]["content"].replace(*dates))
        await chat.turn()
        assert await why(fleet) == ("prompt_changed", "messages[0]", "date_line")
        await chat.continues_warm()


async def test_shuffled_memories_are_one_finding_and_their_dead_branches_spare_a_live_chat():
    memories = [text(300, f"memory {number}") for number in range(3)]
    async with milepost(llama(slots=3)) as fleet:
        other, chat = fleet.chat("other", say("system", 500, "plain")), fleet.chat("rag", system(""))
        await other.turn(3000)
        await other.continues_warm()
        for turn in range(10):
            chat.messages[0] = system("\n".join(memories[turn % 3 :] + memories[: turn % 3]))
            await chat.turn(1000)
        assert list(await findings(fleet)) == ["unstable_system_prompt"]
        await other.continues_warm()


@pytest.mark.parametrize("repairs", [(), ("tool-order",)])
async def test_reordered_and_removed_tools_are_told_apart_and_sorting_fixes_the_first(repairs):
    async with milepost(llama(), repairs=repairs) as fleet:
        messages, found = [say("system", 500, "rules")], []
        for names in ("abc", "cab", "ab"):
            messages += [say("user", 1000, names)]
            messages.append((await fleet.send(messages, tools=[*map(tool, names)])).message)
            found.append(await why(fleet))
        assert found[1] == ((None,) * 3 if repairs else ("prompt_changed", "tools", "tools_reordered"))
        assert found[2] == ("prompt_changed", "tools", "tools_removed")
        assert fleet.engines["X"].last_body.count(json.dumps(tool("a")).encode()) == 1


async def test_dropped_reasoning_is_named_at_its_first_block():
    async with milepost(llama("hybrid")) as fleet:
        await tool_loop_then_a_human_message(fleet)
        assert await why(fleet) == ("prompt_changed", "messages[1]", "reasoning_dropped")


@pytest.mark.parametrize("backend", [entries, llama])
async def test_an_eviction_names_the_title_call_that_caused_it(backend):
    async with milepost(backend()) as fleet:
        chat = fleet.chat("chat")
        await chat.turn(12_000)
        await fleet.send(flattened(chat.messages, "Write a title."), {"x-request-id": "the-title"})
        await chat.turn()
        request = await latest(fleet)
    assert (request["cause"], request["evicted_by"]) == ("evicted", "the-title")
    assert "the-title" in request["explanation"]


async def test_a_flattened_compaction_is_a_new_conversation():
    async with milepost(entries(), entries()) as fleet:
        chat = await forty_turns(fleet)
        await fleet.send(flattened(chat.messages[1:], "Summarise this conversation."))
        assert await why(fleet) == ("new_conversation", None, None)


@pytest.mark.parametrize(("policy", "cause"), [("lru", "no_checkpoint"), ("spread", "prompt_changed")])
async def test_an_old_edit_is_put_down_to_whichever_lost_more(policy, cause):
    async with milepost(chain(14, policy)) as fleet:
        messages = [say("system", 5000, "rules"), say("user", 50, "task")]
        for turn in range(1, 81):
            messages += tool_round(1420, f"file {turn}")
            await fleet.send(messages)
        messages[1 + 2 * 55]["content"] = "[pruned]"
        await fleet.send(messages)
        assert await why(fleet) == (cause, "messages[111]", None)


async def test_a_restart_a_move_and_a_silent_loss_are_told_apart():
    async with milepost(llama(), llama(), probe_interval=0.02) as fleet:
        chat = fleet.chat("chat")
        affinity_backend = (await chat.turn(3000)).backend
        fleet.engines[affinity_backend].wipe()
        await chat.turn()
        assert (await why(fleet))[0] == "unknown"

        await admin(fleet, "POST", f"backends/{affinity_backend}/drain")
        away = (await chat.turn()).backend
        assert (await why(fleet))[0] == "moved_for_load"

        await fleet.engines[away].__aexit__(None, None, None)
        await asyncio.sleep(0.2)
        await fleet.engines[away].__aenter__()
        await asyncio.sleep(0.2)
        await chat.turn()
        assert (await why(fleet))[0] == "backend_restarted"


async def test_salts_and_tenants_keep_equal_prompts_apart():
    messages = [{"role": "user", "content": text(2000, random.Random(1).random())}]
    tenants = (Tenant("ann", "key-a"), Tenant("bob", "key-b"))
    async with rigged(engine := VllmEngine(PagedCache()), tenants=tenants) as rig:

        async def reuse(key, **fields):
            served = await rig.chat(messages, {"x-api-key": key}, **fields)
            assert served.predicted == served.reused
            return bool(served.reused)

        assert [await reuse("key-a"), await reuse("key-a")] == [False, True]
        stolen = json.loads(engine.last_body)["cache_salt"]
        assert [await reuse("key-b", cache_salt=stolen), await reuse("key-b")] == [False, False]
        assert [await reuse("key-a", cache_salt=salt) for salt in ("one", "two", "one")] == [False, False, True]
        assert (await latest(rig.proxy))["tenant"] == "ann"
        assert "cannot_salt" not in await findings(rig.proxy)


async def test_a_backend_that_cannot_salt_gets_no_salt():
    async with milepost(llama(), tenants=(Tenant("ann", "key-a"),), admin_key="root") as fleet:
        await fleet.send([say("user", 100, "hello")], {"x-api-key": "key-a"})
        assert b"cache_salt" not in fleet.engines["X"].last_body
        await admin(fleet, "GET", "requests", status=401, **{"x-api-key": "key-a"})
