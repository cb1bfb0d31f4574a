"""Connect to Redis, whether it is one server, a group under Sentinel, or a cluster."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError

from milepost.config.redis_url import RedisAddress

Client = Redis | RedisCluster

REDIS_ERRORS = (RedisError, RedisClusterException, OSError)  # a timeout is an OSError


@asynccontextmanager
async def connected(address: RedisAddress, connect_timeout: float) -> AsyncIterator[Client]:
    """Yield a client that connects on first use, and close it afterwards.

    It never retries, since a write that timed out may have happened.
    """
    options = _transport_options(address, connect_timeout)
    options["username"] = address.username
    options["password"] = address.password
    options["socket_timeout"] = None  # each call has a timeout of its own
    async with AsyncExitStack() as stack:
        client: Client
        if address.topology == "cluster":
            client = RedisCluster(
                startup_nodes=[ClusterNode(host, port) for host, port in address.nodes],
                require_full_coverage=False,
                dynamic_startup_nodes=False,
                **options,
            )
        elif address.topology == "sentinel":
            sentinel_options = _sentinel_options(address, connect_timeout)
            group = Sentinel(address.nodes, sentinel_kwargs=sentinel_options)
            for sentinel in group.sentinels:
                stack.push_async_callback(sentinel.aclose)
            client = group.master_for(address.group, db=address.database, **options)
        else:
            host, port = address.nodes[0]
            client = Redis(host=host, port=port, db=address.database, **options)
        stack.push_async_callback(client.aclose)
        yield client


def _transport_options(address: RedisAddress, connect_timeout: float) -> dict[str, Any]:
    """Return the options that the connections to servers and to sentinels have in common."""
    options: dict[str, Any] = {
        "protocol": 2,
        "retry": Retry(NoBackoff(), 0),
        "socket_connect_timeout": connect_timeout,
    }
    if address.tls:
        options["ssl"] = True
        options["ssl_ca_certs"] = address.ca_file
        options["ssl_certfile"] = address.cert_file
        options["ssl_keyfile"] = address.key_file
    return options


def _sentinel_options(address: RedisAddress, connect_timeout: float) -> dict[str, Any]:
    """Return the options for asking a sentinel. A silent one must leave time to ask the next."""
    timeout = connect_timeout / (len(address.nodes) + 1)
    options = _transport_options(address, timeout)
    options["socket_timeout"] = timeout
    options["password"] = address.sentinel_password
    return options
