"""People with keys of their own, who share a cache. `benchmarks.users` has twenty of them on real engines."""

import asyncio

import pytest

from milepost.app import serving
from milepost.cli.folder_owner import Owner
from milepost.cli.serve import parse
from milepost.config import BackendSettings, Settings, Tenant, User
from milepost.config.errors import ConfigError
from rig.engines import PagedCache, VllmEngine
from rig.servers import counter
from rig.simulated import rigged, say
from tests.gateway.test_owner import started
from tests.gateway.test_streams import NAMED, STREAM, looked_up, story
from tests.gateway.test_tenancy import respond, uses_of
from tests.support.admin import admin, key_of
from tests.support.client import client_of, until
from tests.support.scripted import Scripted, answer, like_llama, proxying, sending
from tests.support.wire import chat

USERS = (User("ann", "key-a"), User("bob", "key-b"))
ANN, BOB, SHARED = {"x-api-key": "key-a"}, {"Authorization": "Bearer key-b"}, {"x-api-key": "shared"}


async def usage_of(proxy):
    items = (await admin(proxy, "GET", "usage?by_day=false", **key_of(proxy)))["items"]
    return {(item["tenant"], item["user"]): item for item in items}


def test_a_user_may_be_in_a_tenant_and_have_several_keys():
    flags = ["--tenant=acme=t", "--user=acme/ann+ai@x.org=a/b=", "--user= bob = 1\r\n", "--user=bob=2,a=="]
    settings, _ = parse(["--backend=127.0.0.1:1", *flags])
    assert settings.users == (User("ann+ai@x.org", "a/b=", "acme"), User("bob", "1"), User("bob", "2,a=="))
    assert "a/b=" not in repr(settings)


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--user=hush"], "NAME=KEY"),
        (["--user=/ann=hush"], "NAME=KEY"),
        (["--user=a/b/ann=hush"], "NAME=KEY"),
        (["--user=ann=hush,bob=hush2"], "expected one NAME=KEY"),
        (["--tenant=acme=hush;zeta=hush2"], "expected one NAME=KEY"),
        (["--user=ann=1", "--user=José=hush", "--user=cy=3"], "item 2 of 3"),
        (["--user=acme/ann=hush"], "no --tenant is named acme"),
        (["--user=ann=hush", "--user=bob=hush"], "nobody else has"),
        (["--user=ann=hush", "--api-key=hush"], "nobody else has"),
        (["--user=ann=hush", "--admin-key=hush"], "a key of its own"),
        (["--user-header=Authorization"], "holds a key"),
        (["--user-header=X-User: ann"], "a header's name"),
    ],
)
def test_a_wrong_user_is_explained_without_its_key(flags, says):
    with pytest.raises(ConfigError, match=says) as raised:
        parse(["--backend=127.0.0.1:1", *flags])
    assert "hush" not in str(raised.value)


def test_a_run_with_only_users_keeps_its_folder_as_they_change_and_shares_it_with_no_other_run():
    def keys(**settings):
        return Owner.of(Settings(**settings), "model", []).keys

    assert keys(users=USERS) == keys(users=USERS[:1])
    assert keys(users=USERS) not in (keys(users=USERS, port=1), keys())


async def test_twenty_users_on_five_engines_are_all_served_and_share_the_system_prompt():
    users = tuple(User(f"user{number}", f"key-{number}") for number in range(20))
    system = say("system", 600, "shared")
    async with rigged(*(VllmEngine(PagedCache()) for _ in range(5)), users=users) as rig:
        served = [await rig.chat([system, say("user", 30, user.name)], {"x-api-key": user.key}) for user in users]
        usage = await usage_of(rig.proxy)
    prefilled_system = [turn.backend for turn in served if turn.reused < 500]
    assert len(prefilled_system) == len(set(prefilled_system))
    for user, turn in zip(users, served, strict=True):
        counted = usage[None, user.name]
        assert (counted["prompt_tokens"], counted["cached_tokens"]) == (turn.tokens, turn.reused)


async def test_users_share_their_tenant_s_cache_and_no_other():
    tenants = (Tenant("acme", "key-acme"), Tenant("zeta", "key-zeta"))
    users = (User("ann", "1", "acme"), User("bob", "2", "acme"), User("ann", "3", "zeta"), User("ann", "4"))
    messages = [say("user", 300, "secret")]
    async with rigged(VllmEngine(PagedCache()), tenants=tenants, users=users) as rig:
        reused = [(await rig.chat(messages, {"x-api-key": key})).reused > 0 for key in ("1", "2", "key-acme", "3", "4")]
        accounts = set(await usage_of(rig.proxy))
        async with rig.http.post(f"{rig.engines['A'].url}/v1/chat/completions", json=chat(messages, model="sim")):
            assert rig.engines["A"].served[-1].cached_tokens == 0  # nobody's prompt has gone unsalted
    assert reused == [False, True, True, False, False]
    assert accounts == {("acme", "ann"), ("acme", "bob"), ("acme", None), ("zeta", "ann"), (None, "ann")}


async def test_only_a_key_lets_in_and_none_reaches_the_backend():
    async with proxying(x := Scripted(), users=USERS) as milepost:
        strangers = ({}, {"x-api-key": ""}, {"x-api-key": "key-"}, {"x-api-key": "mp-é"}, key_of(milepost.proxy))
        assert {(await milepost.post(chat(), headers=headers)).status for headers in strangers} == {401}
        assert {(await milepost.post(chat(), headers=headers)).status for headers in (ANN, BOB)} == {200}
        await admin(milepost.proxy, "GET", "usage", status=401, **ANN)
        await admin(milepost.proxy, "POST", "warm", chat(), **key_of(milepost.proxy))
    assert not [name for call in x.calls for name in ("Authorization", "x-api-key") if name in call.request.headers]


async def test_a_user_s_key_counts_beside_the_team_s_and_with_spaces_around_it():
    async with proxying(Scripted(), users=USERS, api_key="shared", user_header="X-User") as milepost:
        for headers in (
            SHARED | BOB | {"X-User": "ann"},
            {"x-api-key": " key-b\t"},
            {"Authorization": "bearer  key-b "},
        ):
            assert (await milepost.post(chat(), headers=headers)).status == 200
        assert set(await usage_of(milepost.proxy)) == {(None, "bob")}


async def test_a_stored_response_is_its_user_s_alone_and_stays_so_after_a_restart(tmp_path):
    settings = {"users": USERS, "api_key": "shared", "state_dir": tmp_path}
    async with Scripted() as x:
        async with proxying(x, **settings) as milepost:
            name = await respond(milepost, ANN)
            assert await uses_of(milepost, name, BOB) == {404}
        await x.start()
        async with proxying(x, **settings) as milepost:
            assert await uses_of(milepost, name, BOB) == await uses_of(milepost, name, SHARED) == {404}
            assert await uses_of(milepost, name, ANN) == {200}


async def test_on_a_real_engine_a_stream_is_its_user_s_alone_and_usage_is_what_the_engine_counted(llama):
    engine = await llama("attention", "-np", 1, "-c", 2048)
    backends = (BackendSettings(engine.url, "X"),)
    settings = Settings(backends, port=0, steer="off", users=USERS, api_key="shared")
    async with serving(settings) as proxy, client_of(proxy.url) as milepost:
        told = await milepost.post(story(8), headers=ANN | NAMED)
        for other in (BOB, SHARED):
            assert (await milepost.get(STREAM, headers=other)).status == 404
            assert (await milepost.post(None, STREAM, "DELETE", headers=other)).status == 404
            assert await looked_up(milepost, other) == {}
        await milepost.post(story(3), headers=BOB | NAMED)
        await milepost.post(story(2) | {"stream": False}, headers=BOB)
        assert (await milepost.get(STREAM, headers=ANN)).body == told.body
        ann, bob = (await usage_of(proxy)).values()
    assert (ann["output_tokens"], bob["output_tokens"]) == (8, 5)
    assert await counter(engine.url, "llamacpp:tokens_predicted_total") == 13
    assert sum(user["prompt_tokens"] - user["cached_tokens"] for user in (ann, bob)) == await engine.tokens_read()


async def test_no_user_gets_the_routes_of_the_engine_s_owner():
    async with started(like_llama(Scripted()), users=USERS, api_key="shared", user_header="X-User") as milepost:
        callers = (SHARED, ANN, SHARED | {"X-User": "cy"})
        assert [(await milepost.post({}, "/tools", headers=headers)).status for headers in callers] == [200, 403, 403]


async def test_a_gateway_names_users_but_a_user_cannot_pass_for_another():
    async with proxying(Scripted(), users=USERS, api_key="shared", user_header="X-User") as milepost:
        name = await respond(milepost, SHARED | {"X-User": "ann"})
        assert await uses_of(milepost, name, SHARED | {"X-User": "cy"}) == {404}
        assert await uses_of(milepost, name, BOB | {"X-User": "ann"}) == {404}
        assert await uses_of(milepost, name, [*SHARED.items(), ("X-User", "ann"), ("X-User", "cy")]) == {404}
        assert await uses_of(milepost, name, ANN) == {200}
        assert (await milepost.post(chat(), headers={"X-User": "ann"})).status == 401

        for odd in ('José "J" <b>', "x" * 5000, "x" * 5001, "a\tb"):
            await milepost.post(chat(), headers=SHARED | {"X-User": odd})
        names = {user for _, user in await usage_of(milepost.proxy)} - {"ann", "bob", "cy"}
    assert sorted(name[0] for name in names) == ["J", "~", "~", "~"]
    assert max(map(len, names)) < 30


@pytest.mark.parametrize("first", [ANN, SHARED | {"X-User": "ann"}], ids=["by key", "by gateway"])
async def test_a_user_with_many_requests_holds_up_a_colleague_by_one_turn(first):
    x = like_llama(Scripted())
    async with proxying(x, users=USERS, api_key="shared", user_header="X-User") as milepost:
        queue = milepost.proxy.context.queue
        x.then(sending(release := asyncio.Event(), answer))
        milepost.start(chat("held"), headers=first)
        await until(lambda: x.calls)
        # Her keys differ, and she is still one.
        senders = [("ann", ANN), ("ann", first), ("ann", {"Authorization": "Bearer key-a"}), ("ann", ANN)]
        for count, (name, headers) in enumerate([*senders, ("bob", SHARED | {"X-User": "bob"})], start=1):
            milepost.start(chat(name), headers=headers)
            await until(lambda count=count: len(queue) == count)
        listed = [await admin(milepost.proxy, "GET", name, **key_of(milepost.proxy)) for name in ("running", "queue")]
        assert [{item["user"] for item in page["items"]} for page in listed] == [{"ann"}, {"ann", "bob"}]
        release.set()
        await asyncio.gather(*milepost.tasks)
        usage = await usage_of(milepost.proxy)
    assert [call.fields["messages"][0]["content"] for call in x.calls if call.body].index("bob") == 3
    assert usage[None, "bob"]["wait_seconds"] > 0
