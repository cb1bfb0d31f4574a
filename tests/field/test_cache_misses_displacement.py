"""Requests that would push a warm conversation out."""

import pytest

from tests.field.cache_misses import entries, llama, milepost, say, text


def flattened(messages, instruction):
    transcript = "\n".join(f"{message['role']}: {message['content']}" for message in messages)
    return [{"role": "user", "content": f"{instruction}\n{transcript}"}]


@pytest.mark.parametrize("headers", [None, {"x-session-id": "one"}], ids=["no id", "one session id"])
@pytest.mark.parametrize("quoted", [slice(-1, None), slice(None)], ids=["short title", "long title"])
async def test_a_title_call_goes_elsewhere_and_the_next_turn_hits(headers, quoted):
    async with milepost(entries(1), entries(1)) as fleet:
        chat = fleet.chat("chat", headers=headers)
        first = await chat.turn(12_000)

        title = await fleet.send(flattened(chat.messages[quoted], "Write a title for this chat."), headers)

        assert title.backend != first.backend
        await chat.continues_warm()


async def test_with_one_entry_on_one_backend_the_turn_after_a_title_call_is_known_to_be_cold():
    async with milepost(entries(1)) as fleet:
        chat = fleet.chat("chat")
        await chat.turn(12_000)
        await fleet.send(flattened(chat.messages, "Write a title for this chat."))
        second = await chat.turn()
    assert second.cached < 10
    assert second.foreseen


async def forty_turns(fleet, headers=None):
    chat = fleet.chat("long", say("system", 2000, "rules"), headers=headers)
    for _ in range(40):
        await chat.turn(1000)
    return chat


async def test_compaction_is_cold_when_flattened_and_warm_when_it_extends_the_history():
    async with milepost(entries(1), entries(1)) as fleet:
        chat = await forty_turns(fleet)
        flat = await fleet.send(flattened(chat.messages[1:], "Summarise this conversation."))
        assert flat.predicted < 10
        assert flat.cached < 10
        await chat.continues_warm(20)


UNTOLD = pytest.mark.xfail(strict=True, reason="without an id, the old chain looks like another chat that has paused")


@pytest.mark.parametrize("identified", [True, pytest.param(False, marks=UNTOLD)], ids=["thread ids", "no ids"])
async def test_once_the_compacted_chat_continues_its_old_chain_is_first_to_go(identified):
    def thread(name):
        return {"thread-id": name} if identified else None

    async with milepost(entries(1), entries(1), entries(1)) as fleet:
        bystander = fleet.chat("bystander", say("system", 2000, "other rules"), headers=thread("bystander"))
        await bystander.turn(6000)
        old = await forty_turns(fleet, thread("long"))
        await bystander.continues_warm()
        await old.continues_warm(20)  # the instruction to summarise
        shortened = fleet.chat("shortened", old.messages[0], headers=thread("long"))
        await shortened.turn(1500)
        for _ in range(3):
            await shortened.continues_warm()

        # Three places for three live chats. The old chain is much the longest, but nobody will return to it.
        newcomer = fleet.chat("newcomer", headers=thread("newcomer"))
        await newcomer.turn(3000)

        for chat in (bystander, shortened, newcomer):
            await chat.continues_warm()


@pytest.mark.parametrize("backend", [llama, entries])
async def test_saving_a_shared_20k_does_not_destroy_a_private_80k(backend):
    async with milepost(backend(), backend()) as fleet:
        veteran = fleet.chat("veteran", say("system", 20_000, "rules"))
        held = await veteran.turn(80_000)

        new = await fleet.chat("new", say("system", 20_000, "rules")).turn()

        assert new.backend != held.backend
        assert new.predicted == new.cached == 0
        await veteran.continues_warm()


async def test_a_shared_system_prompt_does_not_draw_a_new_chat_into_an_occupied_slot():
    async with milepost(llama(slots=2)) as fleet:
        veteran = fleet.chat("veteran", say("system", 20_000, "rules"))
        await veteran.turn(80_000)
        await fleet.chat("new", say("system", 20_000, "rules")).turn()
        await veteran.continues_warm()
        assert len({run.slot for run in fleet.engines["X"].served}) == 2


@pytest.mark.parametrize(
    ("shared", "own"),
    [("session-id", "thread-id"), ("x-claude-code-session-id", "x-claude-code-agent-id")],
    ids=["Codex", "Claude Code"],
)
async def test_sub_agents_that_share_a_session_id_leave_their_parent_warm(shared, own):
    async with milepost(entries(2), entries(2)) as fleet:

        def agent(name, *first_messages):
            return fleet.chat(name, *first_messages, headers={shared: "session", own: name})

        parent = agent("parent", say("system", 3000, "rules"))
        await parent.turn(9000)
        brief = {"role": "system", "content": f"{text(1000, 'rules')} {text(500, 'sub-agent rules')}"}
        children = [agent(f"child {number}", brief) for number in range(3)]
        for child in children:
            await child.turn(3000)
        for chat in (*children, *children, parent):
            await chat.continues_warm()

        fork = await agent("fork", *parent.messages).turn()

        assert fork.reuses(parent.last)
