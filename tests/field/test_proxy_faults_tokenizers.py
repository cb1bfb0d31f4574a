"""A tokenizer that is slow, missing or wrong never stops the traffic."""

import asyncio
import json
import time
from datetime import datetime

from milepost_tokenizers import counters, hf
from tests.support.client import client_of, until
from tests.support.scripted import TEMPLATE, Scripted, like_llama, proxying, replying, sending
from tests.support.wire import DONE, chat, delta, prose, usage

HUGE = prose("w", 120_000)  # about 200,000 tokens


def warnings(log):
    return [line["event"] for line in log if line["log_level"] == "warning"]


async def test_offline_with_a_model_called_default_milepost_falls_back_and_still_routes_by_prefix(
    milepost_process, tmp_path
):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "TIKTOKEN_CACHE_DIR": str(tmp_path)}
    async with Scripted("default") as x, Scripted("default") as y:
        process = await milepost_process(
            "--backend", x.url, "--backend", y.url, "--tokenizer", "hf:default", env=offline
        )
        async with client_of(process.url) as milepost:
            first, second, third = [await milepost.post(chat(HUGE, model="default")) for _ in range(3)]
    assert first.backend == second.backend == third.backend
    assert third.predicted > 0.9 * third.tokens > 150_000
    await process.stop()  # the log is written in the background
    assert process.log().count("could not load the tokenizer") == 1


async def test_a_tokenizer_that_failed_to_load_is_not_tried_again(monkeypatch):
    def load(*arguments):
        attempts.append(arguments)
        raise OSError("offline")

    attempts = []
    monkeypatch.setattr(hf, "load", load)
    async with proxying(Scripted(), tokenizer="hf:default") as milepost:
        assert {(await milepost.post(chat(f"{number}"))).status for number in range(5)} == {200}
    assert len(attempts) == 1


async def test_streams_and_health_go_on_while_a_huge_prompt_is_being_counted(monkeypatch):
    counted, hurry = [], asyncio.Event()

    def count(text):
        counted.append(len(text))
        if not hurry.is_set():
            time.sleep(0.002)
        return len(text) // 4

    monkeypatch.setattr(counters, "load_tiktoken", lambda _: count)
    async with proxying(x := Scripted(), tokenizer="tiktoken:slow") as milepost:
        x.then(sending(delta("a"), more := asyncio.Event(), delta("b"), DONE))
        live = milepost.start(chat(stream=True))
        await until(lambda: x.calls)
        huge = milepost.start(chat(HUGE))
        await until(lambda: sum(counted) > 1000)

        more.set()
        assert (await live).body.endswith(DONE)
        assert (await milepost.get("/health")).status == 200
        assert sum(counted) < len(HUGE)
        hurry.set()
        assert (await huge).tokens > 200_000


async def test_a_template_that_asks_for_the_date_is_rendered(log):
    today = f"{datetime.now():%Y-%m-%d}"
    x = like_llama(Scripted(), "{{ strftime_now('%Y-%m-%d') }}" + TEMPLATE, preamble=today)
    async with proxying(x, tokenizer="engine") as milepost:
        await milepost.post(chat("First"))
        x.routes["/apply-template"] = replying({}, 500)  # from here on, only Milepost's own rendering can be right
        result = await milepost.post(chat("Hello"))
    assert (result.status, result.tokens) == (200, len(f"{today}<user>Hello\n"))
    assert warnings(log) == []


async def test_a_template_that_raises_costs_only_the_exact_count(log):
    x = like_llama(Scripted(), "{{ raise_exception('no') }}")
    x.routes["/apply-template"] = replying({}, 500)
    async with proxying(x, tokenizer="engine") as milepost:
        first, second = [await milepost.post(chat(prose("a"))) for _ in range(2)]
    assert (first.status, second.status) == (200, 200)
    assert second.predicted > 0.9 * second.tokens
    assert {line["count"] for line in log if line["event"] == "request"} == {"approximate"}


async def test_a_count_that_the_backend_contradicts_draws_a_warning_and_changes_no_later_count(log):
    x = like_llama(Scripted())
    x.script = replying({"choices": [], "usage": usage(1300, None)})
    async with proxying(x, tokenizer="engine") as milepost:
        results = [await milepost.post(chat(letter * 993)) for letter in "abcd"]
    labels = [line["count"] for line in log if line["event"] == "request"]
    assert ([result.tokens for result in results], labels) == ([1000] * 4, ["exact"] * 4)
    assert "disagree" in json.dumps(warnings(log))
