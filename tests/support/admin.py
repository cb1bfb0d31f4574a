"""The admin API as an operator calls it."""

import aiohttp


async def admin(proxy, method, path, body=None, status=None, **headers):
    """`proxy` is anything with a `url`."""
    async with (
        aiohttp.ClientSession() as http,
        http.request(method, f"{proxy.url}/admin/{path}", json=body, headers=headers) as response,
    ):
        assert response.status == status if status else response.ok, await response.text()
        return await response.json()


def key_of(proxy):
    """The header with an in-process Milepost's admin key, if it has one."""
    key = proxy.context.settings.admin_key if hasattr(proxy, "context") else None
    return {"x-api-key": key} if key else {}


async def latest(proxy):
    return (await admin(proxy, "GET", "requests?limit=1", **key_of(proxy)))["items"][0]


async def findings(proxy):
    return {finding["kind"]: finding for finding in (await admin(proxy, "GET", "stats", **key_of(proxy)))["findings"]}
