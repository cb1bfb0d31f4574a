"""The dashboard in a real browser, with traffic going through."""

import pytest
from playwright.async_api import expect

from rig.engines import LlamaEngine, SlotCache
from rig.make_models import model_path
from rig.run_server import RunServer, llama_command
from rig.simulated import conversation, rigged, say
from tests.support.admin import admin
from tests.support.client import client_of
from tests.support.wire import chat

MODEL = """<img src=x onerror="document.title='run'"><b>big</b>"""
TURNS = conversation(1000, [800] * 3, "agent")


def engine():
    return LlamaEngine(SlotCache(hybrid=True), name=MODEL), {"cache_ram": 0}


async def test_it_follows_traffic_and_pins_and_drains(page):
    problems, fetched = [], []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text) if message.type == "error" else None)
    page.on("request", lambda request: fetched.append(request.url))
    async with rigged(engine()) as rig:
        await page.goto(f"{rig.proxy.url}/admin/")
        await expect(page.get_by_text("There are no conversations yet.")).to_be_visible()

        for messages in TURNS:
            await rig.chat([say("user", 300, len(messages))], {"x-request-id": f"title-{len(messages)}"})
            await rig.chat(messages)
        await expect(page.locator("#misses")).to_contain_text("Request title-6 pushed this conversation out")
        await expect(page.locator("#findings")).to_contain_text("--steer store")
        await expect(page.locator(".chain line.tick")).to_have_count(4)
        await expect(page.locator("#reuse circle").first).to_be_visible()
        await expect(page.locator(".backend")).to_contain_text(MODEL)
        assert (await page.title(), await page.locator("img, b").count()) == ("Milepost", 0)

        await page.get_by_role("button", name="Pin", exact=True).first.click()
        await expect(page.get_by_role("button", name="Unpin")).to_be_visible()
        await page.get_by_role("button", name="Drain").click()
        await expect(page.get_by_role("button", name="Resume")).to_be_visible()
        assert (await admin(rig.proxy, "GET", "chains"))["items"][0]["pinned"]
        assert (await admin(rig.proxy, "GET", "backends/A"))["state"] == "drained"
        assert problems == []
        assert all(url.startswith(f"{rig.proxy.url}/admin/") for url in fetched)


async def test_under_run_it_keeps_showing_why_the_last_backend_is_not_drained(page, launch, tmp_path):
    run = await launch(RunServer(llama_command("-m", model_path("attention"), "-c", 2048), folder=tmp_path))
    await page.goto(f"{run.url}/admin/")
    await page.get_by_role("button", name="Drain").click()
    async with client_of(run.url) as client:
        await client.post(chat(max_tokens=1))
    await expect(page.locator("#chains .chain")).to_have_count(1)  # so the page has been refreshed since
    await expect(page.get_by_text("is the last backend that can serve")).to_be_visible()


@pytest.mark.parametrize(("scheme", "background"), [("light", "rgb(245, 246, 244)"), ("dark", "rgb(17, 22, 21)")])
async def test_on_a_phone_it_asks_for_the_key_and_fits(page, scheme, background):
    await page.set_viewport_size({"width": 360, "height": 740})
    await page.emulate_media(color_scheme=scheme)
    async with rigged(engine(), admin_key="sesame") as rig:
        await rig.chat(TURNS[0])
        await page.goto(f"{rig.proxy.url}/admin")
        for key, shown in (("wrong", "That is not the admin key."), ("sesame", "Recent misses")):
            await page.get_by_label("Admin key").fill(key)
            await page.get_by_role("button", name="Open").click()
            await expect(page.get_by_text(shown)).to_be_visible()
        await expect(page.locator("body")).to_have_css("background-color", background)
        assert await page.evaluate("document.documentElement.scrollWidth") == 360


async def test_rows_stay_under_the_pointer_and_each_click_acts_once_on_the_row_aimed_at(page):
    problems = []
    page.on("pageerror", problems.append)
    clients = ("claude-cli/2.1", "codex_exec/0.1", "opencode/1.19")
    rows = page.locator("#chains .chain")
    async with rigged(LlamaEngine(SlotCache(4))) as rig:

        async def talk(client):
            await rig.chat([say("user", 300, client)], {"User-Agent": client})

        async def listed():
            return {row["client"]: row["pinned"] for row in (await admin(rig.proxy, "GET", "chains"))["items"]}

        for client in clients:
            await talk(client)
        await page.goto(f"{rig.proxy.url}/admin/")
        await expect(rows.locator("strong")).to_have_text(["OpenCode", "Codex", "Claude Code"])
        pin = rows.nth(1).get_by_role("button", name="Pin")
        await pin.hover()
        box = await pin.bounding_box()

        await talk(clients[0])  # the list reorders and grows, and a section appears above it
        await talk("curl/8")
        await rig.http.post(f"{rig.proxy.url}/v1/chat/completions", data=b"{")
        await page.evaluate("refresh()")
        await expect(page.locator("#failures")).to_contain_text("Its body was not JSON.")
        await expect(rows.locator("strong")).to_have_text(["OpenCode", "Codex", "Claude Code", "curl"])
        assert await pin.bounding_box() == pytest.approx(box, abs=1)
        for is_hidden in ("true", "false"):  # more goes from above than the page can scroll back
            await page.evaluate(f"keepingStill(() => byId('figures').hidden = {is_hidden})")
            await page.evaluate("refresh()")
            assert await pin.bounding_box() == pytest.approx(box, abs=1)

        await page.mouse.down()
        await page.mouse.up()
        await expect(rows.nth(1).get_by_role("button", name="Unpin")).to_be_visible()
        await page.mouse.down(click_count=2)  # the second half of a slow double click
        await page.mouse.up(click_count=2)

        await rows.first.get_by_role("button", name="Delete").click()
        await expect(page.get_by_role("dialog")).to_contain_text("OpenCode")
        await page.get_by_role("dialog").get_by_role("button", name="Delete").click()
        await page.mouse.move(5, 5)
        await expect(rows.locator("strong")).to_have_text(["Codex", "curl", "Claude Code"])
        assert await listed() == {"Codex": True, "curl": False, "Claude Code": False}

        await page.get_by_role("button", name="Drain").click()
        await expect(page.get_by_role("alert")).to_contain_text("Nothing can be served: A is drained.")

        timeline = [{"at": at, "reuse": 0.5} for at in (0, 10, 910, 920)]  # with 15 idle minutes
        count_lines = "stats => chart(400, stats, 'reuse', String, 1).querySelectorAll('polyline').length"
        assert await page.evaluate(count_lines, {"now": 930, "timeline": timeline}) == 2
    assert problems == []
