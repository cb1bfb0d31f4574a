"""Advice names only the flags and variables that would change something."""

import pytest

from milepost.engines.llamacpp.advice import fixes_for, state_flags
from milepost.engines.llamacpp.options import LlamaOptions
from milepost.insight.advice import TITLES, Setup, advice_for
from rig.engines import template
from tests.field.cache_misses import llama, milepost, say, tool_round
from tests.support.admin import admin, findings, latest

REPAIRS = ("tool-order", "attribution-line", "system-prompt")
STORING = Setup(has_slots=True, can_save=True, store=True, thins=True)


def all_fixes(setup):
    return " ".join(advice_for(kind, setup).fix for kind in TITLES)


@pytest.mark.parametrize(
    ("setup", "absent"),
    [
        (STORING, ["--steer", "--slot-save-path", "--cache-ram"]),
        (Setup(has_slots=True, store=True), ["--steer", "--prompt-cache"]),
        (Setup(has_slots=True, can_save=True), ["--slot-save-path", "--prompt-cache"]),
        (Setup(), ["--steer", "--slot-save-path", "--cache-ram", "--prompt-cache", "--checkpoint"]),
        (Setup(strategy="longest-prefix", repairs=REPAIRS), ["--strategy", "--repair"]),
        (Setup(detail="no_history", repairs=REPAIRS[:2]), ["--repair"]),
    ],
)
def test_no_fix_names_a_flag_that_is_set_or_that_does_not_apply(setup, absent):
    assert [flag for flag in absent if flag in all_fixes(setup)] == []


@pytest.mark.parametrize(
    ("setup", "kind", "flag"),
    [
        (STORING, "evicted", "--prompt-cache-budget"),
        (STORING, "no_checkpoint", "--prompt-cache-policy spread"),
        (Setup(has_slots=True, store=True), "backend_restarted", "--slot-save-path"),
        (Setup(), "date_line", "--repair system-prompt"),
        (Setup(), "unstable_system_prompt", "--repair system-prompt"),
        (Setup(template="{% if clear_thinking %}"), "reasoning_dropped", '"clear_thinking": false'),
    ],
)
def test_a_fix_names_the_flag_that_would_help(setup, kind, flag):
    assert flag in advice_for(kind, setup).fix


@pytest.mark.parametrize("has_variable", [True, False])
async def test_preserve_thinking_is_advised_only_for_a_template_that_has_it(has_variable, monkeypatch, log):
    if not has_variable:
        monkeypatch.setattr(template, "CHAT_TEMPLATE", template.CHAT_TEMPLATE.replace("preserve_thinking", "false"))
    async with milepost(llama()) as fleet:
        messages = []
        for turn in range(3):
            messages.append(say("user", 300, f"task {turn}"))
            await fleet.send(messages, chat_template_kwargs={"preserve_thinking": False})
            messages += tool_round(1000, f"file {turn}", reasoning_content="Let me think. " * 50)
            await fleet.send(messages, chat_template_kwargs={"preserve_thinking": False})
        miss = (await admin(fleet, "GET", "requests?reread=true"))["items"][0]
        fixes = [miss["fix"], (await findings(fleet))["reasoning_dropped"]["fix"]]
    fixes += [record["fix"] for record in log if "fix" in record]
    assert ["preserve_thinking" in fix for fix in fixes] == [has_variable] * 3


async def test_with_the_store_on_a_miss_is_not_told_to_turn_it_on():
    async with milepost(llama(), steer="store") as fleet:
        chats = [fleet.chat(topic) for topic in ("one", "other")]
        for chat in chats * 2:
            await chat.turn(2000)
        fixes = [(await latest(fleet))["fix"], (await findings(fleet))["evicted"]["fix"]]
    assert all("--slot-save-path" in fix and "--steer" not in fix for fix in fixes)


@pytest.mark.parametrize(("kind", "flag"), [("evicted", "--cache-ram"), ("no_checkpoint", "--checkpoint-min-step")])
def test_no_fix_names_a_flag_that_would_harm_the_ram_tier(kind, flag):
    options = LlamaOptions(cache_ram=0)
    assert flag in " ".join(fixes_for(kind, options, has_ram_tier=False))
    assert list(fixes_for(kind, options, has_ram_tier=True)) == []


def test_an_unlimited_prompt_cache_is_not_told_to_grow():
    assert list(fixes_for("evicted", LlamaOptions(cache_ram=-1), has_ram_tier=False)) == []


def test_only_flags_that_change_the_state_are_remembered_and_no_value_is():
    flags = state_flags(["llama-server", "-m", "a.gguf", "-c", "8192", "-ctk", "q8_0", "--api-key", "hush"])
    assert list(flags) == ["-ctk"]
    assert flags != state_flags(["llama-server", "-ctk", "q4_0"])
