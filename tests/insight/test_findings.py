"""Conversations are told apart and followed, and findings come and go with their causes."""

import pytest

from milepost.gateway.clients import client_name
from milepost.insight.findings import MAX_QUIET_SECONDS, MIN_MENDED_HITS, Recurrence
from rig.simulated import rigged
from tests.field.cache_misses import llama, milepost, say, text
from tests.support.admin import admin, findings, latest

HELLO = {"role": "user", "content": "hello"}


def dated(minute):
    return {"role": "system", "content": f"Current time: 10:{minute:02}\n{text(1000, 'rules')}"}


async def rows(fleet):
    return (await admin(fleet, "GET", "chains"))["items"]


@pytest.mark.parametrize("history", [0, 2], ids=["none", "trimmed"])
async def test_a_changing_time_is_found_although_the_client_sends_no_whole_history(history):
    async with milepost(llama()) as fleet:
        for minute in range(3):
            turns = [say(role, 20, f"{role} {minute}") for role in ("user", "assistant")[:history]]
            await fleet.send([dated(minute), *turns, say("user", 20, f"question {minute}")])
        found = await findings(fleet)
    assert list(found) == ["date_line"]
    assert "--repair" not in found["date_line"]["fix"]  # which needs the history


@pytest.mark.parametrize("clients", [("one", "other"), ("same", "same")])
async def test_two_programs_that_both_say_hello_are_two_conversations(clients):
    async with milepost(llama(slots=2)) as fleet:
        chats = [
            fleet.chat(number, say("system", 1000, number), HELLO, headers={"User-Agent": f"{client}/1.0"})
            for number, client in enumerate(clients)
        ]
        for chat in chats:
            chat.messages.append((await fleet.send(chat.messages, chat.headers)).message)
        for chat in chats * 2:
            await chat.turn()
        misses = (await admin(fleet, "GET", "stats"))["misses"]
        assert (misses["new_conversation"], "prompt_changed" in misses) == (2, False)
        assert [(row["client"], row["turns"]) for row in await rows(fleet)] == [(name, 3) for name in clients[::-1]]


async def test_a_conversation_whose_system_prompt_keeps_changing_has_one_row_and_keeps_its_pin():
    async with rigged(llama()) as rig:
        messages, ledger = [dated(0), say("user", 100, "task")], rig.proxy.context.state.ledger
        await rig.chat(messages)
        chain = (await latest(rig.proxy))["chain"]
        await admin(rig.proxy, "PUT", f"chains/{chain[:8]}/pin")
        for minute in range(1, 5):
            messages = [dated(minute), *messages[1:], say("assistant", 10, minute), say("user", 100, minute)]
            await rig.chat(messages)
        (row,) = await rows(rig.proxy)
        assert (row["id"], row["pinned"], row["turns"], len(row["holders"])) == (chain, True, 5, 1)
        _, session = next(ledger.sessions.newest())
        assert session.chain in ledger.sessions.pins

        await admin(rig.proxy, "DELETE", f"chains/{chain[:8].upper()}")
        assert (await rows(rig.proxy), ledger.sessions.pins, list(ledger.history.turns)) == ([], {}, [])


async def test_a_finding_goes_once_its_own_client_has_been_mended():
    async with milepost(llama(slots=2)) as fleet:
        chat = fleet.chat("chat", {}, headers={"User-Agent": "claude-cli/2.1"})
        other = fleet.chat("other", headers={"User-Agent": "curl/8"})
        for minute in range(3):
            chat.messages[0] = dated(minute)
            await chat.turn(10)
        for talker, is_found in ((other, True), (chat, False)):
            assert (await findings(fleet))["date_line"]["client"] == "Claude Code"
            for _ in range(MIN_MENDED_HITS):
                await talker.turn(10)
            assert ("date_line" in await findings(fleet)) == is_found


def test_a_miss_that_comes_once_a_day_stays_a_finding_between_days_but_not_for_ever():
    yesterday, today = Recurrence(1, 100, "a", 0.0, hits=200), Recurrence(1, 100, "b", 86_400.0, hits=300)
    assert not yesterday.is_over(today.at)
    today.follow(yesterday)
    assert not today.is_over(today.at + 86_400)
    assert today.is_over(today.at + MAX_QUIET_SECONDS + 1)


async def test_a_new_date_is_named_after_a_restart_and_its_finding_lasts_until_the_settings_change(tmp_path):
    messages = [dated(0), say("user", 500, "task")]
    seen = []
    for minute, repairs in enumerate([(), (), (), ("tool-order",)]):
        async with milepost(llama(), state_dir=tmp_path, repairs=repairs) as fleet:
            messages = [dated(minute), *messages[1:], say("assistant", 10, minute), say("user", 10, minute)]
            await fleet.send(messages)
            seen.append(((await latest(fleet))["pattern"], list(await findings(fleet))))
    assert seen == [(None, []), ("date_line", []), ("date_line", ["date_line"]), ("date_line", [])]


async def test_a_drain_by_hand_draws_no_advice():
    async with milepost(llama(), llama()) as fleet:
        chat = fleet.chat("chat")
        backend = (await chat.turn(3000)).backend
        for _ in range(2):
            await admin(fleet, "POST", f"backends/{backend}/drain")
            drained, backend = backend, (await chat.turn(3000)).backend
            await admin(fleet, "POST", f"backends/{drained}/resume")
        miss = await latest(fleet)
        assert (miss["fix"], await findings(fleet)) == (None, {})
        assert "drained" in miss["explanation"]


async def test_a_client_that_rewrites_its_last_messages_is_not_told_to_keep_more_checkpoints():
    async with milepost(llama("hybrid")) as fleet:
        history = [say("system", 1000, "rules"), say("user", 20, "task"), say("assistant", 3000, "plan")]
        for turn in range(4):
            history += [say("user", 20, f"ask {turn}"), say("assistant", 20, f"done {turn}")]
            files = [say("user", 1500, "files"), say("assistant", 10, "ok"), say("user", 20, f"ask {turn + 1}")]
            await fleet.send(history + files)
        fix = (await findings(fleet))["no_checkpoint"]["fix"]
    assert "--checkpoint-min-step" in fix
    assert "--steer" not in fix


@pytest.mark.parametrize(
    ("headers", "name"),
    [
        ({"User-Agent": "claude-cli/2.1.90 (external, cli)"}, "Claude Code"),
        ({"User-Agent": "codex_exec/0.120.0 (Debian 13; x86_64)"}, "Codex"),
        ({"User-Agent": "OpenAI/Python 2.8.1", "X-Title": "Aider"}, "Aider"),
        ({"User-Agent": "curl/8.14.1"}, "curl"),
        ({"User-Agent": "x" * 500}, "x" * 32),
        ({"User-Agent": "<b>\udcff"}, ""),
        ({}, ""),
    ],
)
def test_a_client_is_named_without_its_version_or_any_markup(headers, name):
    assert client_name(headers) == name
