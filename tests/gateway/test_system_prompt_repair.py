"""`--repair system-prompt` in a running Milepost: what reaches the backend, and what is kept on disk."""

import json
import shutil
import stat
from contextlib import asynccontextmanager
from pathlib import Path

from milepost.config import Tenant, User
from milepost.dialects import ROUTED
from milepost.dialects.system_prompt import Conversation
from milepost.state import system_prompts
from milepost.state.ledger import Ledger
from milepost.state.system_prompts import SystemPrompts
from tests.support.admin import admin, latest
from tests.support.client import CHAT
from tests.support.scripted import Scripted, proxying
from tests.support.system_prompts import MONDAY, PATHS, TUESDAY, fields_of

REPAIR = ("system-prompt",)
SAMPLE = Path(__file__).parents[1] / "state" / "fixtures" / "system-prompt-1.json"
TALK = ("hello", "hi", "fix it", "done", "why")


async def forwarded(milepost, backend, dialect, *conversation, **options):
    """Send a request, and return the fields that the backend got."""
    assert (await milepost.post(fields_of(dialect, *conversation), PATHS[dialect], **options)).status == 200
    return backend.calls[-1].fields


async def kept_files(milepost, folder):
    await milepost.proxy.context.carryover.system_prompts.flush()
    return files_in(folder)


def files_in(folder):
    return sorted(folder.glob("system-prompts*/*"))


@asynccontextmanager
async def opened(folder):
    prompts = SystemPrompts()
    async with prompts.opened(Ledger(8), folder / "system-prompts"):
        yield prompts


def conversation(number, items=1):
    return Conversation(f"{number:x}", "scope", (MONDAY,), (), 1, tuple(range(items)), 0)


async def test_the_cached_system_prompt_and_its_notes_outlast_restarts_in_every_dialect(tmp_path, log):
    sent = []
    for system, length in ((MONDAY, 1), (TUESDAY, 3), (TUESDAY, 5)):
        async with proxying(backend := Scripted(), repairs=REPAIR, state_dir=tmp_path) as milepost:
            sent.append({name: await forwarded(milepost, backend, name, system, *TALK[:length]) for name in PATHS})
    for name, path in PATHS.items():
        first, second, third = (ROUTED[path].read(turn[name]).messages for turn in sent)
        assert second[:2] == first
        assert third[:4] == second
        assert "+ Today is Tuesday" in str(second[3])

    files = files_in(tmp_path)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (files[0].parent, *files)] == [0o700, 0o600, 0o600, 0o600]
    assert "careful agent" not in str(log)


async def test_by_default_nothing_is_changed_or_kept(tmp_path):
    async with proxying(backend := Scripted(), state_dir=tmp_path) as milepost:
        await forwarded(milepost, backend, "chat", MONDAY, "hello")
        assert await forwarded(milepost, backend, "chat", TUESDAY, *TALK[:3]) == fields_of("chat", TUESDAY, *TALK[:3])
        assert await kept_files(milepost, tmp_path) == []


async def test_a_tenant_that_sends_anothers_history_gets_none_of_its_system_prompt():
    tenants = (Tenant("ann", "key-a"), Tenant("bob", "key-b"))
    backends = (Scripted(tenants=("ann",)), Scripted(tenants=("bob",)))
    async with proxying(*backends, repairs=REPAIR, tenants=tenants) as milepost:

        async def system_prompt(key, *conversation):
            result = await milepost.post(fields_of("chat", *conversation), headers={"x-api-key": key})
            return backends["XY".index(result.backend)].calls[-1].fields["messages"][0]["content"]

        await system_prompt("key-a", MONDAY, "hello")
        assert await system_prompt("key-b", TUESDAY, *TALK[:3]) == TUESDAY
        assert await system_prompt("key-a", TUESDAY, *TALK[:3]) == MONDAY


async def test_a_user_that_sends_anothers_history_gets_none_of_its_system_prompt():
    users = (User("ann", "key-a"), User("bob", "key-b"))
    async with proxying(backend := Scripted(), repairs=REPAIR, users=users) as milepost:
        await forwarded(milepost, backend, "messages", MONDAY, "hello", headers={"x-api-key": "key-a"})
        for key, system in (("key-b", TUESDAY), ("key-a", MONDAY)):
            sent = await forwarded(milepost, backend, "messages", TUESDAY, *TALK[:3], headers={"x-api-key": key})
            assert sent["system"] == system


async def test_deleting_a_conversation_deletes_its_text_and_no_others(tmp_path):
    async with proxying(backend := Scripted(), repairs=REPAIR, state_dir=tmp_path) as milepost:
        await forwarded(milepost, backend, "chat", "Keep this one.", "bonjour")
        await forwarded(milepost, backend, "chat", MONDAY, "hello")
        chain = (await latest(milepost))["chain"]
        explained = await admin(milepost, "POST", "explain", fields_of("chat", TUESDAY, *TALK[:3]))
        assert explained["chain"] == chain
        assert len(await kept_files(milepost, tmp_path)) == 2

        await admin(milepost, "DELETE", f"chains/{chain}")
        (left,) = files_in(tmp_path)
        assert "Keep this one." in left.read_text()
        assert "Monday" not in str(await forwarded(milepost, backend, "chat", TUESDAY, *TALK[:3]))


async def test_a_repaired_turn_is_parsed_only_from_where_it_leaves_the_one_before():
    said = [f"message {number} " + "word " * 100 for number in range(61)]
    async with proxying(backend := Scripted(), repairs=REPAIR) as milepost:
        await forwarded(milepost, backend, "chat", MONDAY, *said[:57])
        await forwarded(milepost, backend, "chat", TUESDAY, *said[:59])
        context = milepost.proxy.context
        body = json.dumps(fields_of("chat", TUESDAY, *said)).encode()
        repaired = await context.carryover.system_prompts.repair(ROUTED[CHAT], body, ("", ""))
        assert (await context.carryover.bodies.parse(repaired.body)).shared("messages") == 60


async def test_an_odd_body_a_folder_that_cannot_be_written_or_a_fault_fails_no_request(tmp_path, monkeypatch):
    odd_bodies = [
        b'{"messages":[{"role":"system","content":"\\ud800"},{"role":"user","content":"a"}]}',
        b'{"messages":[{"role":"system","content":"a"},7]}',
        b'{"messages":[{"role":"system"}]}',
        b'{"messages":[{"role":"system","content":"a"}],"seed":NaN}',
        b'{"messages":[{"role":"system","content":"a"},{"role":"user","content":7}]}',
    ]
    (tmp_path / "system-prompts-0").touch()
    async with proxying(backend := Scripted(), repairs=REPAIR, state_dir=tmp_path) as milepost:
        for body in odd_bodies:
            assert (await milepost.post(body)).status == 200
            assert backend.calls[-1].body == body
        await forwarded(milepost, backend, "chat", MONDAY, "hello")
        assert MONDAY in (await forwarded(milepost, backend, "chat", TUESDAY, *TALK[:3]))["messages"][0].values()
        assert await milepost.metric("failures_total") == 0

        monkeypatch.setattr(system_prompts, "body_for", None)
        assert await forwarded(milepost, backend, "chat", TUESDAY, *TALK) == fields_of("chat", TUESDAY, *TALK)
        assert await milepost.metric("failures_total", phase="repair") == 1


async def test_a_flood_of_first_turns_stays_within_its_own_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(system_prompts, "MAX_NEW_CONVERSATIONS", 2)
    async with opened(tmp_path) as prompts:
        prompts.keep(conversation(0, items=3), chain=0)
        for number in range(1, 5):
            prompts.keep(conversation(number), chain=number)
            await prompts.flush()
        assert [path.stem[-1] for path in files_in(tmp_path)] == ["0", "3", "4"]

        monkeypatch.setattr(system_prompts, "MAX_BYTES", 2 * len(MONDAY) + 100)
        prompts.keep(conversation(5), chain=5)
    assert [path.stem[-1] for path in files_in(tmp_path)] == ["0", "5"]


async def test_a_conversation_whose_chain_has_changed_has_one_file(tmp_path):
    async with opened(tmp_path) as prompts:
        for chain in (1, 2):
            prompts.keep(conversation(7), chain)
            await prompts.flush()
    assert [path.name for path in files_in(tmp_path)] == ["0000000000000002-7.json"]


async def test_forgetting_a_chain_deletes_its_file_even_of_a_later_version(tmp_path):
    async with opened(tmp_path) as prompts:
        prompts.keep(conversation(1), chain=1)
        await prompts.flush()
        (tmp_path / "system-prompts" / f"{1:016x}-2.json").write_text('{"version": 2}')
        prompts.forget(1)
    assert files_in(tmp_path) == []


async def test_a_stored_file_opens_and_damaged_ones_are_deleted_but_not_a_later_versions(tmp_path):
    folder = tmp_path / "system-prompts"
    folder.mkdir()
    sample = Path(shutil.copy(SAMPLE, folder / f"{1:016x}-a1.json"))
    later = folder / f"{2:016x}-2.json"
    later.write_text('{"version": 2}')
    (folder / f"{3:016x}-3.json").write_text('{"version": 1, "conver')
    (folder / f"{4:016x}-4.json.x.draft").write_text(MONDAY)
    async with opened(tmp_path) as prompts:
        body = json.dumps(fields_of("chat", TUESDAY, *TALK)).encode()
        messages = json.loads((await prompts.repair(ROUTED[CHAT], body, ("ann", ""))).body)["messages"]
    assert messages[0]["content"] == MONDAY
    assert "+ Today is Tuesday" in messages[3]["content"]
    assert messages[5]["content"] == "why"
    assert files_in(tmp_path) == [sample, later]
