"""llama-server's own web UI, served and answered through Milepost, in a real browser."""

import json

from playwright.async_api import expect


async def test_the_engines_web_ui_completes_a_chat(page, llama, milepost_process):
    # The UI sets no limit of its own, and a random model never stops. Today's engine is built without its UI.
    engines = [await llama("attention", "--n-predict", "8", old=True) for _ in range(2)]
    milepost = await milepost_process(*engines)
    await page.goto(milepost.url, wait_until="networkidle")  # it ignores Enter until it has read /props

    await page.get_by_role("textbox").fill("How far is the next milepost?")
    async with page.expect_response("**/v1/chat/completions") as sent:
        await page.get_by_role("textbox").press("Enter")
    response = await sent.value

    assert response.status == 200
    assert response.headers["x-milepost-backend"] in {engine.name for engine in engines}
    chunks = [json.loads(line[6:]) for line in (await response.text()).splitlines() if line.startswith("data: {")]
    output = "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
    assert len(output.split()) == 8
    await expect(page.get_by_role("group", name="Assistant message")).to_contain_text(output, timeout=30_000)
