"""llama-server's own web UI, served and answered through Milepost, in a real browser."""

import json
import re

from playwright.async_api import expect

from rig.make_models import model_path
from rig.run_server import RunServer
from rig.tools import llama_server


async def chat_in(page):
    """Send a message, see the answer on the page, and return the name of the backend that gave it."""
    await page.get_by_role("textbox").fill("How far is the next milepost?")
    async with page.expect_response("**/v1/chat/completions") as sent:
        await page.get_by_role("textbox").press("Enter")
    response = await sent.value

    assert response.status == 200
    chunks = [json.loads(line[6:]) for line in (await response.text()).splitlines() if line.startswith("data: {")]
    output = "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
    assert len(output.split()) == 8
    await expect(page.get_by_role("group", name="Assistant message")).to_contain_text(output, timeout=30_000)
    return response.headers["x-milepost-backend"]


async def test_the_engines_web_ui_completes_a_chat(page, llama, milepost_process):
    # The UI sets no limit of its own, and a random model never stops. Today's engine is built without its UI.
    engines = [await llama("attention", "--n-predict", "8", old=True) for _ in range(2)]
    milepost = await milepost_process(*engines)
    await page.goto(milepost.url, wait_until="networkidle")  # it ignores Enter until it has read /props
    assert await chat_in(page) in {engine.name for engine in engines}


async def test_under_run_a_routers_web_ui_loads_a_model_and_chats(page, launch, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/tiny.gguf").symlink_to(model_path("attention"))
    router = [llama_server(old=True)[0], "--models-dir", "models", "-t", 1, "-c", 2048, "--n-predict", 8]
    run = await launch(RunServer(router, folder=tmp_path))
    page.set_default_timeout(60_000)
    await page.goto(run.url, wait_until="networkidle")

    # The UI reads a model's properties once it has seen it loaded.
    described = page.expect_response(lambda response: "/props?model=tiny" in response.url and response.ok)
    async with described, page.expect_response("**/models/load") as loading:
        await page.get_by_role("button", name=re.compile("^(tiny|Select model)$")).click()  # it may preselect one
        await page.get_by_role("option", name="tiny").click()
    assert (await loading.value).status == 200
    await chat_in(page)
