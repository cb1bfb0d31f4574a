"""Nothing that a tenant's client sends can change the key that sets it apart from other tenants."""

import pytest

from milepost.config import Tenant
from milepost.core.prompt import KEY_BYTES
from milepost.dialects.chat import CHAT
from tests.support.scripted import Scripted, proxying
from tests.support.wire import chat

CHOSEN = [{"cache_salt": "x"}, {"lora": [{"id": 0}]}, {"a_new_field": 1}, {"cache_salt": "x", "a_new_field": 1}]


@pytest.mark.parametrize("fields", CHOSEN)
async def test_a_client_s_own_scope_comes_after_its_tenant_s(fields):
    async with proxying(Scripted(), tenants=(Tenant("ann", "key"),)) as milepost:
        (pool,) = milepost.proxy.context.fleet.pools
        plain, chosen = [(await pool.identifier.identify(CHAT, chat(**own), "ann")).prompt for own in ({}, fields)]
    assert chosen.keys[:KEY_BYTES] == plain.keys[:KEY_BYTES]
    assert chosen.common(plain) == 0
