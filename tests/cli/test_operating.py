"""`milepost status` and `milepost doctor`, as processes."""

import asyncio
import json
import os
from importlib.metadata import version

from milepost.cli import main
from rig.engines import LlamaEngine, PagedCache, SlotCache, VllmEngine
from rig.redis_servers import RedisServer
from rig.servers import MILEPOST, free_port
from rig.simulated import conversation, rigged


async def milepost(*arguments, **env):
    pipe = asyncio.subprocess.PIPE
    env = os.environ | {"COLUMNS": "160", **env}
    process = await asyncio.create_subprocess_exec(MILEPOST, *map(str, arguments), stdout=pipe, stderr=pipe, env=env)
    out, err = await process.communicate()
    return process.returncode, (out + err).decode()


async def test_status_shows_the_fleet_as_text_and_as_json():
    async with rigged(LlamaEngine(SlotCache(hybrid=True), name="[bold]x\x1b[2J"), admin_key="sesame") as rig:
        for messages in conversation(1000, [500] * 2, "agent"):
            await rig.chat(messages)
        where = ("status", "--url", rig.proxy.url)
        status, text = await milepost(*where, MILEPOST_ADMIN_KEY="sesame")
        assert status == 0
        assert all(part in text for part in ("2 requests", "llama.cpp", "[bold]x", "--|", "new conversation"))
        assert "\x1b" not in text
        assert f"Version: {version('milepost')}." in text
        async with rig.http.get(f"{rig.proxy.url}/metrics") as metrics:
            assert f'milepost_build_info{{version="{version("milepost")}"}} 1' in await metrics.text()
        _, printed = await milepost(
            "status", "--port", rig.proxy.url.rpartition(":")[2], "--json", "--admin-key", "sesame"
        )
        assert json.loads(printed)["stats"]["misses"] == {"new_conversation": 1}
        assert await milepost(*where) == (
            2,
            f"milepost: {rig.proxy.url} needs its admin key; give --admin-key, or its --state-dir\n",
        )
        assert "does not answer like Milepost" in (await milepost("status", "--url", rig.engines["A"].url))[1]
    assert "nothing answers" in (await milepost(*where))[1]


async def test_doctor_names_the_missing_flags_and_prefills_nothing_without_a_trial(llama, launch, tmp_path):
    plain, saving = await llama("hybrid"), await llama("hybrid", "--slot-save-path", tmp_path)
    redis = await launch(RedisServer(folder=tmp_path))
    async with VllmEngine(PagedCache()) as vllm:
        flags = [f"--backend={each.url}" for each in (plain, saving, vllm)] + ["--redis", redis.url]
        status, text = await milepost("doctor", *flags)
    assert status == 0
    assert all(
        flag in text for flag in ("--slot-save-path DIR", "--steer store", "--kv-transfer-config", "engine, exact")
    )
    assert await plain.tokens_read() == await saving.tokens_read() == await redis.call("DBSIZE") == 0
    assert "bytes a token" in (await milepost("doctor", "--backend", saving.url, "--trial"))[1]


def test_doctor_refuses_the_settings_that_serve_refuses(capsys):
    assert main(["doctor", "--backend", f"127.0.0.1:{free_port()}", "--ram-dir", "ram"]) == 2
    assert "needs a --checkpoint-dir" in capsys.readouterr().err


async def test_doctor_fails_on_what_would_not_work(tmp_path):
    async with LlamaEngine(SlotCache()) as engine:
        status, text = await milepost(
            *("doctor", "--backend", engine.url, "--backend", f"127.0.0.1:{free_port()}"),
            *("--redis", f"redis://:hush@127.0.0.1:{free_port()}", "--tokenizer", f"tiktoken:{__file__}"),
            *("--checkpoint-dir", tmp_path / "none"),
        )
    assert (status, text.count("\nproblem")) == (1, 4)
    assert "hush" not in text
