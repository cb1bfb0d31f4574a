"""The prefill in a user's pause, on the paced llama-server under Qwen3.5's own template."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from itertools import pairwise

import pytest

from milepost.app import serving
from milepost.config import Settings, Tenant
from milepost.core.request import Usage
from milepost.engines.llamacpp import LlamaCpp
from milepost.engines.settings import backend_settings
from milepost.gateway import prefilling
from milepost.scheduler import next_turn
from rig.paced import Pace
from rig.pauses import ALLOWED, Agent, bench, engine_flags
from rig.router import LlamaRouter
from rig.servers import counter
from rig.tool_loops import TASK_TOKENS, Loop
from tests.support.admin import admin
from tests.support.client import PATIENCE, client_of, until

pytestmark = pytest.mark.real

PACE = Pace(prefill=200_000, step_ms=0)
STEP_TOKENS = 256
MARKUP = 40  # tokens around an answer and a question
NEVER = 1e6  # seconds
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


@dataclass
class Steps:
    """The steps that have reached the engine's door, where a test can hold them."""

    lengths: list = field(default_factory=list)
    allowed: asyncio.Event = field(default_factory=asyncio.Event)


@pytest.fixture
def steps(monkeypatch):
    made, send = Steps(), LlamaCpp.prefill_tokens
    made.allowed.set()

    async def held(engine, slot, ids):
        made.lengths.append(len(ids))
        await made.allowed.wait()
        return await send(engine, slot, ids)

    monkeypatch.setattr(LlamaCpp, "prefill_tokens", held)
    monkeypatch.setattr(next_turn, "step_tokens", lambda *_: STEP_TOKENS)
    monkeypatch.setattr(prefilling, "MIN_PAUSE", 0.0)
    monkeypatch.setattr(prefilling, "POLL_SECONDS", 0.005)
    monkeypatch.setattr(prefilling, "MAX_STEP_SECONDS", NEVER)
    return made


@pytest.fixture
async def start(llama, tmp_path, steps):
    async with AsyncExitStack() as stack:

        async def start(kind="hybrid", *flags, **settings):
            flags = (*engine_flags(), "-np", 2, "--cache-ram", 0, "--slot-save-path", tmp_path, *flags)
            engine = await llama(kind, *flags, pace=PACE)
            backends = (backend_settings(url=engine.url, name="A", cache_ram=0),)
            settings = Settings(backends, port=0, drain_timeout=0, state_dir=tmp_path / "state", **settings)
            proxy = await stack.enter_async_context(serving(settings))
            await proxy.backend_up()
            await proxy.context.fleet.tokenizers_loaded(PATIENCE)
            return engine, proxy

        yield start
        steps.allowed.set()


async def pause(proxy):
    await until(lambda: not proxy.context.state.ledger.leases and not proxy.context.pauses.workers)


async def held_in_first_step(agent, steps):
    steps.allowed.clear()
    await agent.do_task()
    await until(lambda: steps.lengths)


async def test_under_run_the_user_waits_only_for_the_new_message_where_directly_it_is_the_whole_loop(tmp_path):
    async with bench(tmp_path, PACE, direct=True) as direct:
        agent = Agent(direct.url)
        _, last = await agent.do_task()
        limit = last.output + TASK_TOKENS + ALLOWED
        assert (await agent.send(agent.with_question())).prefilled > agent.steps * agent.result_tokens > limit

    async with bench(tmp_path, PACE, direct=False) as run:
        agent = Agent(run.url)
        for _ in range(2):
            await agent.do_task()
            async with asyncio.timeout(PATIENCE):
                while await to_prefill(run, agent) > limit:  # noqa: ASYNC110 - it is another process
                    await asyncio.sleep(0.05)
        assert (await agent.send(agent.with_question())).prefilled <= limit


async def to_prefill(server, agent):
    explained = await admin(server, "POST", "explain", agent.body(agent.with_question()))
    return explained["prompt_tokens"] - explained["backends"][0]["reuse"]


@pytest.mark.parametrize("kind", ["hybrid", "attention"])
async def test_the_history_and_the_answer_are_prefilled_in_every_dialect_streamed_or_not(start, kind):
    _, proxy = await start(kind)
    for dialect in ("chat", "messages", "responses"):
        for stream in (False, True):
            agent = Agent(proxy.url, dialect, stream, seed=f"{dialect} {stream}", steps=1)
            _, last = await agent.do_task()
            await pause(proxy)
            served = await agent.send(agent.with_question(), 1)
            assert served.prefilled < TASK_TOKENS + last.output, (dialect, stream)


async def test_it_is_no_client_s_request_and_what_it_prefills_counts_against_the_gain(start, steps):
    engine, proxy = await start()
    agent = Agent(proxy.url, steps=8, result_tokens=200)
    steps.allowed.clear()
    await agent.do_task()
    before = await engine.tokens_read()
    steps.allowed.set()
    await pause(proxy)
    in_pause = await engine.tokens_read() - before
    stats = await admin(proxy, "GET", "stats")
    assert stats["requests"] == await counter(proxy.url, "milepost_requests_total") == agent.steps + 1
    assert -stats["tokens_saved"] == await counter(proxy.url, "milepost_lost_tokens_total") == in_pause
    assert agent.steps * agent.result_tokens < in_pause < agent.steps * (agent.result_tokens + 100) + ALLOWED

    served = await agent.send(agent.with_question())
    await pause(proxy)
    record = (await admin(proxy, "GET", "requests?limit=1"))["items"][0]
    assert record["cause"] is None
    assert abs((await admin(proxy, "GET", "stats"))["tokens_saved"]) < ALLOWED
    assert proxy.context.state.ledger.history.records[-1].predicted == served.prompt - served.prefilled


async def test_nothing_is_sent_for_a_conversation_that_only_appends_or_an_answer_that_was_cut_short(start, steps):
    _, proxy = await start()
    agent = Agent(proxy.url, steps=0)
    for _ in range(2):
        await agent.do_task()
        await pause(proxy)
    assert not steps.lengths

    loop = Loop.made_up(3, "cut short").body("chat", 3)["messages"][1:]
    await Agent(proxy.url, seed="cut short").send(loop, limit=5)
    await pause(proxy)
    assert not steps.lengths


async def test_the_user_s_message_waits_for_one_step_and_resumes_from_its_end(start, steps):
    _, proxy = await start()
    agent = Agent(proxy.url)
    await held_in_first_step(agent, steps)
    asking = asyncio.create_task(agent.send(agent.with_question()))
    await until(lambda: proxy.context.pauses.latest_on(proxy.context.fleet.backends["A"]) is None)
    steps.allowed.set()
    served = await asking
    await pause(proxy)
    assert steps.lengths == [served.prompt - served.prefilled]


async def test_no_step_begins_beside_another_request_and_the_rest_follows_it(start, steps):
    _, proxy = await start()
    agent, ledger = Agent(proxy.url), proxy.context.state.ledger
    await held_in_first_step(agent, steps)
    other = await proxy.context.queue.admit(None, lambda: ["A"])
    steps.allowed.set()
    await until(lambda: len(steps.lengths) > 1 or list(ledger.leases) == [other.ticket])
    await asyncio.sleep(10 * prefilling.POLL_SECONDS)
    assert len(steps.lengths) == 1

    proxy.context.state.release(other, Usage())
    await pause(proxy)
    assert max(later - earlier for earlier, later in pairwise(steps.lengths)) == STEP_TOKENS
    assert (await agent.send(agent.with_question())).prefilled < TASK_TOKENS + MARKUP


async def test_a_step_that_does_not_end_is_cancelled_for_a_request(start, steps, monkeypatch):
    monkeypatch.setattr(prefilling, "MAX_STEP_SECONDS", 0.01)
    _, proxy = await start()
    agent = Agent(proxy.url)
    await held_in_first_step(agent, steps)
    async with asyncio.timeout(PATIENCE):
        assert (await agent.send(agent.with_question())).text


@pytest.mark.parametrize("event", ["drain", "stop"])
async def test_a_drain_or_a_stop_ends_it_after_the_step(start, steps, event):
    _, proxy = await start()
    await held_in_first_step(Agent(proxy.url), steps)
    if event == "drain":
        await admin(proxy, "POST", "backends/A/drain")
    else:
        await proxy.context.traffic.drain(close_port=None)
    steps.allowed.set()
    await pause(proxy)
    assert len(steps.lengths) == 1


async def test_a_swap_ends_it_after_the_step_and_the_model_is_not_loaded_again(launch, tmp_path, steps):
    router = LlamaRouter({"tiny": "hybrid", "other": "attention"}, "--models-max", 1, *engine_flags(), folder=tmp_path)
    router.env |= PACE.environment()
    await launch(router)
    settings = Settings((backend_settings(url=router.url, name="A"),), port=0, state_dir=tmp_path / "state")
    async with serving(settings) as proxy, client_of(proxy.url) as client:
        await proxy.ready()
        await client.post({"model": "tiny", **HELLO})
        await proxy.context.fleet.tokenizers_loaded(PATIENCE)
        biases = {"logit_bias": [[260, 100], [2, 85]]}  # a router passes on only one of the two flags
        await held_in_first_step(Agent(proxy.url, fields=biases), steps)
        other = client.start({"model": "other", **HELLO})
        await until(proxy.context.fleet.backends["A"].swapping.locked)
        steps.allowed.set()
        assert (await other).status == 200
        await pause(proxy)
        assert (len(steps.lengths), await router.loaded()) == (1, ["other"])


async def test_a_sleeping_engine_is_left_asleep(start, steps, monkeypatch):
    monkeypatch.setattr(prefilling, "MIN_PAUSE", NEVER)
    _, proxy = await start("hybrid", "--sleep-idle-seconds", 1)
    backend = proxy.context.fleet.backends["A"]
    await Agent(proxy.url, steps=1).do_task()
    async with asyncio.timeout(PATIENCE):
        while not (await backend.client.call("/props")).fields["is_sleeping"]:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    monkeypatch.setattr(prefilling, "MIN_PAUSE", 0.0)
    await pause(proxy)
    assert not steps.lengths
    assert (await backend.client.call("/props")).fields["is_sleeping"]


async def test_after_a_wrong_guess_that_conversation_alone_gets_no_more(start, steps):
    _, proxy = await start()
    agent = Agent(proxy.url)
    await agent.do_task()
    await pause(proxy)
    del agent.history[3:5]  # as a client does that prunes old results
    steps.lengths.clear()
    await agent.do_task()
    await pause(proxy)
    assert not steps.lengths

    await Agent(proxy.url, seed="another").do_task()
    await pause(proxy)
    assert steps.lengths


async def test_agents_that_no_user_answers_get_no_more_until_one_is_answered(start, steps):
    _, proxy = await start()

    async def is_prefilled(agent):
        steps.lengths.clear()
        await agent.do_task()
        await pause(proxy)
        return bool(steps.lengths)

    agents = [Agent(proxy.url, seed=str(number), steps=1) for number in range(4)]
    assert [await is_prefilled(agent) for agent in agents[:3]] == [True, True, False]
    assert await is_prefilled(agents[2])
    assert await is_prefilled(agents[3])


async def test_what_is_prefilled_for_one_tenant_serves_no_other(start, steps):
    _, proxy = await start("hybrid", "-np", 1, tenants=(Tenant("ann", "ann-key"), Tenant("bob", "bob-key")))
    ann = Agent(proxy.url, headers={"x-api-key": "ann-key"})
    await ann.do_task()
    await pause(proxy)
    assert steps.lengths
    served = await replace(ann, headers={"x-api-key": "bob-key"}).send(ann.with_question())
    assert served.prefilled == served.prompt


async def test_nothing_goes_to_a_slot_whose_tenant_is_in_doubt(start, steps, monkeypatch):
    monkeypatch.setattr(prefilling, "MIN_PAUSE", NEVER)
    _, proxy = await start(tenants=(Tenant("ann", "ann-key"), Tenant("bob", "bob-key")))
    await Agent(proxy.url, headers={"x-api-key": "ann-key"}).do_task()
    await until(lambda: not proxy.context.state.ledger.leases)
    proxy.context.state.ledger.slot_users.doubt()
    monkeypatch.setattr(prefilling, "MIN_PAUSE", 0.0)
    await pause(proxy)
    assert not steps.lengths


async def test_the_store_saves_what_was_prefilled_so_that_it_outlasts_the_slot(start, tmp_path, log):
    _, proxy = await start("hybrid", "-np", 1, steer="store", checkpoint_dir=tmp_path)
    await until(lambda: any(record["event"] == "backend saves checkpoints" for record in log))
    agent = Agent(proxy.url)
    await agent.do_task()
    await pause(proxy)
    await Agent(proxy.url, seed="another", steps=0).do_task()
    assert (await agent.send(agent.with_question())).prefilled < TASK_TOKENS + MARKUP
    assert not [record for record in log if record["log_level"] == "error"]
    assert agent.history[0]["content"][:30] not in str(log)
