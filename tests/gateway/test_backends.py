"""Several models, late backends, keys and HTTPS."""

import json
import ssl

import pytest
import trustme

from tests.support.scripted import Scripted, proxying, replying
from tests.support.wire import chat


async def test_each_model_has_its_own_pool_and_the_list_is_merged():
    async with proxying(Scripted("small"), Scripted("large"), Scripted("small")) as milepost:
        listed = json.loads((await milepost.get("/v1/models")).body)["data"]
        served = {
            model: {(await milepost.post(chat(f"{n}", model=model))).backend for n in range(6)}
            for model in ("small", "large")
        }
        embedded = await milepost.post({"model": "large", "input": "a"}, "/v1/embeddings")
        assert json.loads((await milepost.get("/v1/models/large")).body)["id"] == "large"
    assert [card["id"] for card in listed] == ["small", "large"]
    assert served == {"small": {"X", "Z"}, "large": {"Y"}}
    assert embedded.backend == "Y"


async def test_an_unknown_model_gets_a_404_that_lists_the_known_ones():
    backends = Scripted("small"), Scripted("large")
    for backend in backends:
        backend.script = replying({"error": "no such model"}, 404)
    async with proxying(*backends) as milepost:
        result = await milepost.post(chat(model="medium"))
    assert result.status == 404
    assert "large, small" in result.error["message"]


async def test_a_fleet_with_one_model_serves_any_name():
    async with proxying(x := Scripted("small")) as milepost:
        assert (await milepost.post(chat(model="anything"))).status == 200
    assert x.calls[0].fields["model"] == "anything"


async def test_a_model_whose_backends_are_down_is_not_answered_by_another_model():
    async with proxying(x := Scripted("small"), y := Scripted("large")) as milepost:
        await x.stop()
        result = await milepost.post(chat(model="small"))
    assert (result.status // 100, y.calls) == (5, [])


async def test_a_backend_may_start_after_milepost():
    late = await Scripted().start()
    await late.stop()
    async with proxying(late) as milepost:
        assert [(await milepost.get(path)).status for path in ("/healthz", "/readyz", "/health")] == [200, 503, 503]
        early = await milepost.post(chat())
        await late.start()
        await milepost.health_reaches(X="up")
        assert (await milepost.post(chat())).status == (await milepost.get("/readyz")).status == 200
    assert (early.status, early.headers["Retry-After"]) == (503, "2")


def credentials(call):
    return call.request.headers.get("Authorization"), call.request.headers.get("x-api-key")


async def test_each_backend_gets_its_own_key_or_else_the_clients():
    client = {"Authorization": "Bearer client", "x-api-key": "client"}
    async with proxying(x := Scripted("a", key="for-x"), y := Scripted("b")) as milepost:
        for model in "ab":
            await milepost.post(chat(model=model), headers=client)
    assert {credentials(call) for call in x.calls + x.probes} == {("Bearer for-x", None)}
    assert credentials(y.calls[0]) == ("Bearer client", "client")


@pytest.mark.parametrize("headers", [{"Authorization": "Bearer door"}, {"x-api-key": "door"}])
async def test_mileposts_own_key_is_required_and_goes_no_further(headers):
    async with proxying(x := Scripted(), api_key="door") as milepost:
        wrong = {name: f"{value}s" for name, value in headers.items()}
        assert [(await milepost.post(chat(), headers=each)).status for each in ({}, wrong, headers)] == [401, 401, 200]
        assert [(await milepost.get(path)).status for path in ("/v1/models", "/props", "/readyz")] == [401, 401, 200]
    assert [credentials(call) for call in x.calls] == [(None, None)]


async def test_an_https_backend_is_used_only_if_its_certificate_is_trusted(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
    async with proxying(stranger := Scripted(tls=tls), Scripted(tls=tls, ca_file=ca_file)) as milepost:
        assert await milepost.health() == {"X": "down", "Y": "up"}
        assert (await milepost.post(chat(stream=True))).backend == "Y"
    assert stranger.probes == stranger.calls == []
