"""How `status`, `doctor` and `cache` find a Milepost, and what they make of its answers."""

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from milepost.cli.admin_client import AdminClient, CallFailed, Fault
from milepost.cli.running import Running, run_at

LOCAL = Running("http://127.0.0.1:8080", "a.gguf", "a")
ON_THE_LAN = Running("https://192.0.2.1:8081", "b.gguf", "b")


@pytest.mark.parametrize(
    ("url", "run"),
    [
        ("http://LocalHost:8080/v1", LOCAL),
        ("https://[::1]:8080", LOCAL),
        ("http://0.0.0.0:8080", LOCAL),
        ("http://192.0.2.1:8081", ON_THE_LAN),
        ("http://127.0.0.2:8080", None),
        ("http://192.0.2.1:8080", None),
        ("http://localhost:8081", None),
    ],
)
def test_a_run_is_found_by_its_port_and_any_usual_name_of_its_host(url, run):
    assert run_at([LOCAL, ON_THE_LAN], url) is run


def answering(status, body):
    async def answer(_):
        return web.json_response(body, status=status)

    return RawTestServer(answer, host="127.0.0.1")


@pytest.mark.parametrize(
    ("status", "body", "fault", "says"),
    [
        (200, ["items"], Fault.FOREIGN, "does not answer like"),
        (404, {"error": {"message": "File Not Found"}}, Fault.FOREIGN, "does not answer like"),
        (500, {"error": "a string"}, Fault.FOREIGN, "does not answer like"),
        (401, {}, Fault.NEEDS_KEY, "needs its admin key"),
        (500, {"error": {"message": "See {its} log."}}, Fault.REFUSED, "See {its} log."),
    ],
)
async def test_any_answer_but_a_list_is_a_named_fault(status, body, fault, says):
    async with answering(status, body) as server:
        with pytest.raises(CallFailed) as raised:
            await AdminClient(f"http://127.0.0.1:{server.port}").page("chains")
    assert (raised.value.fault, says in str(raised.value)) == (fault, True)


async def test_deleting_what_is_gone_is_no_fault():
    async with answering(404, {"error": {"message": "No chain has that id."}}) as server:
        assert await AdminClient(f"http://127.0.0.1:{server.port}").delete("chains/abcd") is None
