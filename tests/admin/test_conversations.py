"""Finding one conversation among many, and seeing who waits, through the API and in a real browser."""

import asyncio

from playwright.async_api import expect

from rig.engines import LlamaEngine, PagedCache, SlotCache, Speed, VllmEngine
from rig.redis_servers import until
from rig.simulated import conversation, rigged, say
from tests.cli.test_operating import milepost
from tests.support.admin import admin, latest

PHONE = {"width": 360, "height": 740}
MARKUP = "<b>big</b><img src=x>"


async def crowd(rig, turns):
    """Has one conversation of `turns` turns, then 40 others, and gives the first one's id."""
    for number, messages in enumerate(conversation(300, [100] * turns, "needle")):
        await rig.chat(messages, {"x-request-id": f"Needle-{number}"})
    chain = (await latest(rig.proxy))["chain"]
    for number in range(40):
        await rig.chat([say("user", 30, number)])
    return chain


async def test_a_search_needs_every_word_and_a_chain_lists_its_own_requests():
    async with rigged(VllmEngine(PagedCache())) as rig:
        chain = await crowd(rig, 3)

        async def found(query):
            return [each["id"] for each in (await admin(rig.proxy, "GET", f"chains?{query}"))["items"]]

        assert await found("search=nEEdle-1") == await found(f"search={chain[:12]}+SIM") == [chain]
        assert len(await found("search=sim")) == 41
        assert await found("search=needle+nothing") == await found("pinned=true") == []
        shown = await admin(rig.proxy, "PUT", f"chains/{chain}/pin")
        assert (shown["backend"], shown["model"], shown["requests"]) == ("A", "sim", 3)
        assert await found("pinned=true") == await found("limit=1") == [chain]

        requests = await admin(rig.proxy, "GET", f"requests?chain={chain}&limit=2")
        assert ([each["id"] for each in requests["items"]], requests["total"]) == (["Needle-2", "Needle-1"], 3)
        assert (await admin(rig.proxy, "GET", "requests?chain=nonsense"))["total"] == 0


async def test_on_a_phone_a_conversation_is_found_opened_and_pinned_and_its_pin_outlives_a_restart(page, tmp_path):
    problems, rows = [], page.locator("#chains .chain")
    page.on("pageerror", problems.append)
    await page.set_viewport_size(PHONE)
    async with rigged(VllmEngine(PagedCache(), name=MARKUP), state_dir=tmp_path) as rig:
        chain = await crowd(rig, 17)
        await page.goto(f"{rig.proxy.url}/admin/")
        for shown in ("30 of 41", "41 of 41"):
            await page.locator("#chains-pager").get_by_role("button", name="Next").click()
            await expect(page.locator("#chains-pager")).to_contain_text(shown)
        await expect(rows.last).to_contain_text(chain[:8])

        await page.get_by_label("Search conversations").fill("needle")
        await expect(rows).to_have_count(1)
        await rows.get_by_role("button", name=chain[:8]).click()
        await expect(page.locator("#detail")).to_be_visible()
        await page.reload()
        await expect(page.get_by_label("Search conversations")).to_have_value("needle")
        await expect(rows).to_have_count(1)
        await expect(page.locator("#requests li").first).to_contain_text("hit")
        await expect(page.locator("#requests li").first).to_contain_text("first token in")
        await expect(page.locator("#slowest")).to_contain_text("slowest")  # whichever page it is on
        await page.locator("#requests-pager").get_by_role("button", name="Next").click()
        await expect(page.locator("#requests li").last).to_contain_text("new conversation")
        await expect(rows).to_contain_text(MARKUP)
        assert await page.locator("img, b").count() == 0
        assert await page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        await rows.get_by_role("button", name="Pin").click()
        await expect(rows.get_by_role("button", name="Unpin")).to_be_focused()

    async with rigged(VllmEngine(PagedCache()), state_dir=tmp_path) as rig:
        await page.goto(f"{rig.proxy.url}/admin/")
        await expect(rows.first).to_contain_text(chain[:8])
        await expect(rows.first).to_contain_text("17 turns")
        await expect(rows.get_by_role("button", name="Unpin")).to_be_visible()
    assert problems == []


async def test_the_page_shows_who_waits_and_says_that_it_is_stale_while_no_answer_comes(page):
    await page.clock.install()
    async with rigged(LlamaEngine(SlotCache(), speed=Speed(decode=0.01))) as rig:
        chats = [
            asyncio.create_task(rig.chat([say("user", 50, name)], {"x-request-id": name})) for name in ("r0", "r1")
        ]

        async def waiting():
            return (await admin(rig.proxy, "GET", "queue"))["items"]

        await until(waiting)
        (waiter,) = await waiting()
        assert (waiter["id"], waiter["reason"], waiter["backend"], waiter["model"]) == ("r1", "slot", "A", "sim")
        _, printed = await milepost("status", "--url", rig.proxy.url)
        assert ["r1", "slot", "A"] in [line.split()[:3] for line in printed.splitlines()]
        await page.goto(f"{rig.proxy.url}/admin/")
        await expect(page.locator("#queue")).to_contain_text("Waits for a free slot on A.")
        for chat in chats:
            chat.cancel()

        held, stale = [], page.get_by_text("This page is stale")
        await page.route("**/admin/stats", lambda route: held.append(route))
        await expect(stale).to_be_hidden()
        await page.clock.run_for(8000)
        await expect(stale).to_be_in_viewport()
        for route in held:
            await route.continue_()
        await expect(stale).to_be_hidden()
        await expect(page.locator("#queue")).to_be_hidden()
