"""Prompts that change behind their end: Milepost must know how little can be reused."""

import pytest

from tests.field.cache_misses import chain, llama, milepost, say, text, tool_round


async def test_a_date_that_changes_at_midnight_ends_the_reuse_there_for_one_turn():
    def system(date):
        return {"role": "system", "content": f"{text(6000, 'rules')}\nToday's date: {date}\n{text(6000, 'project')}"}

    async with milepost(llama(), llama()) as fleet:
        chat = fleet.chat("night owl", system("2026-03-01"))
        await chat.turn()
        for _ in range(4):
            await chat.continues_warm()

        chat.messages[0] = system("2026-03-02")
        sixth = await chat.turn()

        assert 6000 < sixth.cached < 6020
        assert sixth.foreseen
        assert b"Today's date: 2026-03-02" in fleet.engines[sixth.backend].last_body
        await chat.continues_warm()


async def tool_loop_then_a_human_message(fleet, **fields):
    """Answers to the first prompt of 32k tokens, the loop's last of 111k, and the human's next message."""
    messages = [say("user", 32_000, "task")]
    first = last = await fleet.send(messages, **fields)
    for step in range(3):
        messages += tool_round(26_000, f"file {step}", reasoning_content=text(300, f"thought {step}"))
        before, last = last, await fleet.send(messages, **fields)
        assert last.reuses(before)
    return first, last, await fleet.send([*messages, last.message, say("user", 50, "next task")], **fields)


@pytest.mark.parametrize("kind", ["attention", "hybrid"])
async def test_reuse_ends_at_the_first_reasoning_block_that_the_template_drops(kind):
    async with milepost(llama(kind), llama(kind)) as fleet:
        first, _, human = await tool_loop_then_a_human_message(fleet)
    assert human.reuses(first)
    assert human.cached <= first.length


@pytest.mark.parametrize("kind", ["attention", "hybrid"])
async def test_preserved_reasoning_is_reused_in_full(kind):
    async with milepost(llama(kind), llama(kind)) as fleet:
        _, last, human = await tool_loop_then_a_human_message(fleet, chat_template_kwargs={"preserve_thinking": True})
    assert human.reuses(last)


@pytest.mark.parametrize(("policy", "least", "most"), [("lru", 5000, 5010), ("spread", 65_000, 85_000)])
async def test_an_edit_of_an_old_tool_result_earns_only_the_last_surviving_checkpoint(policy, least, most):
    async with milepost(chain(14, policy)) as fleet:
        messages = [say("system", 5000, "rules"), say("user", 50, "task")]
        for turn in range(1, 81):
            messages += tool_round(1420, f"file {turn}")
            await fleet.send(messages)

        messages[1 + 2 * 55]["content"] = "[pruned]"
        edited = await fleet.send(messages)

    assert least <= edited.cached <= most
    assert edited.foreseen


async def test_a_shorter_match_with_a_checkpoint_beats_a_longer_one_without():
    def hybrid():
        return llama("hybrid")

    async with milepost(hybrid(), hybrid()) as fleet:
        # The earlier of llama.cpp's two checkpoints is 516 tokens before a prompt's end.
        longer = await fleet.send(text(10_000 + 516, "shared"))
        shorter = await fleet.send(f"{text(6000, 'shared')} {text(416, 'aside')}")
        branch = await fleet.send(f"{text(9000, 'shared')} {text(100, 'branch')}")

    assert branch.backend == shorter.backend != longer.backend
    assert branch.predicted == branch.cached == 5900
