"""A request that kills the engine is found and refused, and the others are served."""

import asyncio
import signal
from contextlib import suppress

import psutil
import pytest

from milepost.fleet.crashes import Crashes, Loss, Part, Process
from milepost.gateway.failures import suspects
from rig.make_models import model_path
from rig.run_server import RunServer, llama_command
from tests.support.admin import findings
from tests.support.client import client_of, until
from tests.support.scripted import Scripted, answer, crash, hang, like_llama, proxying
from tests.support.wire import chat

POISON = chat("poison")
REFUSED = (422, "request_crashes_engine")
UNDER_RUN = {"backend_wait": 1800, "probe_interval": 0.02}


class Supervised:
    """An engine that dies of POISON, and is started again as by `milepost run`. Its first requests never end."""

    def __init__(self, milepost, backend, status):
        self.milepost, self.backend, self.status = milepost, backend, status
        self.crashes = 0
        backend.script = self.script

    async def script(self, call):
        if b"poison" in call.body:
            await self.kill(call)
        elif not self.crashes:
            await hang(call)
        else:
            await asyncio.sleep(0.02)  # so that requests which are sent together overlap
            await answer(call)

    async def kill(self, call):
        self.crashes += 1
        self.milepost.tasks.append(asyncio.create_task(self._restart()))
        await crash(call)

    async def _restart(self):
        await self.backend.stop()
        self.milepost.proxy.note_engine_exit(self.status)
        await asyncio.sleep(0.05)
        await self.backend.start()


def outcome(result):
    return result.status, result.error["code"]


async def test_a_request_that_crashes_the_engine_by_itself_does_so_once_and_a_changed_one_is_served():
    async with proxying(x := Scripted(), **UNDER_RUN) as milepost:
        engine = Supervised(milepost, x, -signal.SIGSEGV)
        assert [outcome(await milepost.post(POISON)) for _ in range(3)] == [REFUSED] * 3
        assert (await milepost.post(chat("harmless"))).status == 200
        assert (await findings(milepost))["request_crashes_engine"]["backend"] == "X"
    assert engine.crashes == 1


@pytest.mark.parametrize(("status", "crashes"), [(-signal.SIGABRT, 2), (1, 2), (-signal.SIGKILL, 4)])
async def test_of_several_that_were_running_the_culprit_is_found_and_the_bystanders_are_served(
    monkeypatch, status, crashes
):
    monkeypatch.setattr(suspects, "HEAD_START_SECONDS", 600)
    async with proxying(x := Scripted(), **UNDER_RUN) as milepost:
        engine = Supervised(milepost, x, status)
        bystanders = [milepost.start(chat(f"{number}", stream=bool(number))) for number in range(2)]
        await until(lambda: len(x.calls) == 2)
        culprit = milepost.start(POISON)
        await until(lambda: engine.crashes)
        bystanders.append(milepost.start(chat("a newcomer")))
        assert outcome(await culprit) == outcome(await milepost.post(POISON)) == REFUSED
        assert [result.status for result in await asyncio.gather(*bystanders)] == [200] * 3
    assert engine.crashes == crashes


@pytest.mark.parametrize(("status", "times"), [(-signal.SIGKILL, 2), (137, 2), (-signal.SIGTERM, 4), (0, 4)])
async def test_a_request_whose_engine_is_ended_from_outside_is_served(status, times):
    async with proxying(x := Scripted(), **UNDER_RUN) as milepost:
        engine = Supervised(milepost, x, status)
        x.then(*[engine.kill] * times)
        assert (await milepost.post(chat())).status == 200
    assert engine.crashes == times


async def test_a_new_request_does_not_wait_for_a_suspects_whole_answer(monkeypatch):
    monkeypatch.setattr(suspects, "HEAD_START_SECONDS", 0.05)
    async with proxying(x := Scripted(), **UNDER_RUN) as milepost:
        engine = Supervised(milepost, x, -signal.SIGSEGV)
        x.then(hang, engine.kill, hang)
        for number in range(2):
            milepost.start(chat(f"{number}"))
        await until(lambda: len(x.calls) == 3)
        assert (await milepost.post(chat("new"))).status == 200


async def test_an_engine_that_ends_for_no_known_cause_fails_a_request_the_second_time_and_refuses_none():
    async with proxying(x := Scripted(), **UNDER_RUN) as milepost:
        x.then(*[Supervised(milepost, x, None).kill] * 4)
        assert [(await milepost.post(chat())).status for _ in range(3)] == [502, 502, 200]


async def test_a_prompt_that_crashes_the_engines_tokenizer_is_sent_without_being_counted():
    async with proxying(x := like_llama(Scripted()), tokenizer="engine", **UNDER_RUN) as milepost:
        engine, render = Supervised(milepost, x, -signal.SIGSEGV), x.routes["/apply-template"]
        x.routes["/apply-template"] = lambda call: engine.kill(call) if b"poison" in call.body else render(call)
        x.script = answer
        assert (await milepost.post(POISON)).status == 200
    assert engine.crashes == 1


@pytest.mark.real
async def test_under_run_a_real_engines_fault_is_told_from_a_kill(launch, tmp_path):
    command = llama_command("-m", model_path("attention"), "-c", 8192)
    run = await launch(RunServer(command, "--steer", "off", "--tokenizer", "estimate", folder=tmp_path))

    async def send_and_end_the_engine(how):
        await milepost.post(chat(max_tokens=1))
        (engine,) = run.engines
        engine.suspend()  # so that the request cannot end first
        request = milepost.start(chat(f"{how}", max_tokens=1))
        await milepost.metric_reaches("in_flight", 1)
        engine.send_signal(how)
        with suppress(psutil.NoSuchProcess):
            engine.resume()
        return await request

    async with client_of(run.url) as milepost:
        assert (await send_and_end_the_engine(signal.SIGKILL)).status == 200
        assert outcome(await send_and_end_the_engine(signal.SIGSEGV)) == REFUSED
        assert (await milepost.post(chat(max_tokens=1))).status == 200


def test_a_loss_is_not_blamed_for_a_crash_that_came_much_later():
    crashes = Crashes()
    crashes.note_loss(1, Process(ended_at=60, status=1), Loss(0, Part.ALONE, "X"))
    assert not crashes.is_suspect(1)


def test_a_crash_in_mid_answer_or_after_a_restore_gets_one_more_try_and_an_answer_clears_it():
    crashes = Crashes()
    verdicts = []
    for is_served in (True, False, False):
        crashes.note_loss(1, Process(ended_at=0, status=1), Loss(0, Part.ALONE_AFTER_WORK, "X"))
        verdicts.append(crashes.is_culprit(1))
        if is_served:
            crashes.note_served(1)
    assert verdicts == [False, False, True]


@pytest.mark.parametrize(("kills", "runs_alone"), [(2, False), (3, True)])
def test_requests_that_were_killed_together_take_turns_only_when_one_more_kill_would_decide(kills, runs_alone):
    crashes = Crashes()
    for when in range(kills):
        crashes.note_loss(1, Process(ended_at=when, status=-signal.SIGKILL), Loss(when, Part.AMONG_OTHERS, "X"))
    assert (crashes.is_suspect(1), crashes.is_culprit(1)) == (runs_alone, False)
