"""No foreign web page can spend a backend's key, or learn where the backends are."""

import json

import pytest

from milepost.config import Settings
from milepost.core.errors import ProxyError
from milepost.gateway.http.access import check_site
from tests.support.client import CHAT
from tests.support.scripted import Scripted, hang, proxying
from tests.support.wire import chat

FOREIGN = {"Origin": "https://evil.example"}
REBOUND = {"Host": "evil.example:8800"}


def refusal_of(headers, page=False, **settings):
    try:
        check_site({"Host": "127.0.0.1:8800", **headers}, Settings((), **settings), page=page)
    except ProxyError as error:
        return error.code
    return None


def test_addresses_containers_and_lan_names_are_answered_and_public_names_are_not():
    own = ["localhost:8800", "[::1]:8800", "192.168.1.5", "milepost:8800", "host.docker.internal:8800", "NAS.local."]
    own += ["gpu.lan", "gpu.home.arpa", "milepost.default.svc.cluster.local", "milepost.default.svc", "my_app_1"]
    foreign = ["evil.example", "localhost.evil.example", "127.0.0.1.evil.example", "evil.example.", "[bad", "a.glocal"]
    foreign += ["evil.example:80@localhost", "localhost:1.evil.example"]
    assert [host for host in own if refusal_of({"Host": host})] == []
    assert {refusal_of({"Host": host}) for host in foreign} == {"foreign_host"}


def test_local_pages_and_desktop_applications_are_admitted_and_other_pages_are_not():
    own = ["http://127.0.0.1:8800", "http://localhost:3000", "https://[::1]", "app://obsidian.md", "tauri://localhost"]
    foreign = ["https://evil.example", "null", "", "http://localhost.evil.example", "http://localhost@evil.example"]
    foreign += ["http://192.168.1.9", "chrome-extension://abc", "http://[", "http://127.0.0.1:8800.evil.example"]
    assert [origin for origin in own if refusal_of({"Origin": origin})] == []
    assert {refusal_of({"Origin": origin}) for origin in foreign} == {"foreign_origin"}


@pytest.mark.parametrize(
    ("headers", "options", "code"),
    [
        ({"Host": "nas:8800", "Origin": "http://nas:8800"}, {}, None),
        ({"Host": "nas:8800", "Origin": "http://nas:81"}, {}, "foreign_origin"),
        ({"Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"}, {}, None),
        ({**REBOUND, "Origin": "http://evil.example:8800", "Sec-Fetch-Site": "same-origin"}, {}, "foreign_host"),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}, {"page": True}, "foreign_origin"),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, {}, "foreign_origin"),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, {"page": True}, None),
        ({"Origin": "https://a.b.example"}, {"allowed_origins": ("https://*.b.example",)}, None),
        ({"Origin": "https://a.b.example.org"}, {"allowed_origins": ("https://*.b.example",)}, "foreign_origin"),
        ({"Origin": "https://axb.example"}, {"allowed_origins": ("https://a.b.example",)}, "foreign_origin"),
        ({"Host": "llm.example:443"}, {"allowed_hosts": ("llm.example",)}, None),
        ({"Host": "llm.example"}, {"host": "llm.example"}, None),
        (REBOUND, {"host": "0.0.0.0", "allowed_origins": ("*",)}, "foreign_host"),
    ],
)
def test_a_web_page_is_admitted_or_refused_by_its_origin(headers, options, code):
    assert refusal_of(headers, **options) == code


@pytest.mark.parametrize("headers", [FOREIGN, REBOUND, FOREIGN | REBOUND])
async def test_a_foreign_page_reaches_no_backend_and_can_read_no_answer(headers):
    calls = [("POST", CHAT), ("OPTIONS", CHAT), ("POST", "/tokenize"), ("GET", "/v1/models"), ("GET", "/props")]
    calls += [("GET", "/"), ("DELETE", "/v1/responses/a"), ("GET", "/slots"), ("GET", "/metrics")]
    async with proxying(x := Scripted(key="lent"), heartbeat=0.01, passes=("/slots",)) as milepost:
        x.script = hang
        for method, path in calls:
            async with milepost.open(chat(stream=True), path, method, headers=headers) as response:
                assert (response.status, response.headers.get("Access-Control-Allow-Origin")) == (403, None), path
    assert not x.calls


async def test_a_listed_page_is_served_and_can_read_the_models_and_errors():
    async with proxying(x := Scripted(key="lent"), allowed_origins=("https://evil.example",)) as milepost:
        assert (await milepost.post(chat(), headers=FOREIGN)).status == 200
        own = [await milepost.get("/v1/models", headers=FOREIGN), await milepost.post(b"{", headers=FOREIGN)]
    assert [(each.status, each.headers["Access-Control-Allow-Origin"]) for each in own] == [(200, "*"), (400, "*")]
    assert x.calls[0].request.headers["Authorization"] == "Bearer lent"


async def test_a_client_key_admits_any_page_and_a_page_without_it_is_lent_nothing():
    async with proxying(x := Scripted(key="lent"), api_key="door") as milepost:
        keyless = [await milepost.get("/", headers=FOREIGN), await milepost.post(None, CHAT, "OPTIONS")]
        assert (await milepost.post(chat(), headers={**FOREIGN, **REBOUND, "x-api-key": "door"})).status == 200
        assert (await milepost.get("/metrics", headers={**REBOUND, "x-api-key": "door"})).status == 200
        assert (await milepost.get("/metrics", headers=REBOUND)).status == 403
    assert [call.request.headers.get("Authorization") for call in x.calls] == [None, None, "Bearer lent"]
    assert [(each.status, each.headers.get("x-milepost-backend")) for each in keyless] == [(200, None)] * 2


async def test_a_backend_sees_the_origin_of_other_pages_but_not_of_its_own_web_ui():
    async with proxying(x := Scripted()) as milepost:
        for origin in (milepost.url, "http://localhost:3000"):
            await milepost.post(chat(), headers={"Origin": origin})
    assert [call.request.headers.get("Origin") for call in x.calls] == [None, "http://localhost:3000"]


@pytest.mark.parametrize("settings", [{}, {"api_key": "door"}])
async def test_readiness_shows_a_web_page_no_backend(settings):
    async with proxying(Scripted(), **settings) as milepost:
        for path in ("/readyz", "/health", "/v1/health"):
            for headers in (FOREIGN, REBOUND, {"Origin": "http://localhost:3000"}):
                assert json.loads((await milepost.get(path, headers=headers)).body) == {"status": "ok"}
        full = await milepost.get("/readyz")
    assert (json.loads(full.body)["backends"], full.headers.get("Access-Control-Allow-Origin")) == ({"X": "up"}, None)
