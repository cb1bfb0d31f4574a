"""A client for Redis in any of its topologies."""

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
async def connected(address: RedisAddress, patience: float) -> AsyncIterator[Client]:
    """Give a client that connects on first use. It never retries, since a write that timed out may have happened."""
    common: dict[str, Any] = {"protocol": 2, "retry": Retry(NoBackoff(), 0), "socket_connect_timeout": patience}
    if address.tls:
        files = {"ssl_ca_certs": address.ca_file, "ssl_certfile": address.cert_file, "ssl_keyfile": address.key_file}
        common |= {"ssl": True, **files}
    own: dict[str, Any] = common | {"username": address.username, "password": address.password, "socket_timeout": None}
    async with AsyncExitStack() as stack:
        client: Client
        if address.topology == "cluster":
            nodes = [ClusterNode(*node) for node in address.nodes]
            client = RedisCluster(startup_nodes=nodes, require_full_coverage=False, dynamic_startup_nodes=False, **own)
        elif address.topology == "sentinel":
            # One silent sentinel must leave time to ask the next.
            brief = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), patience / (len(address.nodes) + 1))
            asking = common | brief | {"password": address.sentinel_password}
            group = Sentinel(address.nodes, sentinel_kwargs=asking)
            for sentinel in group.sentinels:
                stack.push_async_callback(sentinel.aclose)
            client = group.master_for(address.group, db=address.database, **own)
        else:
            host, port = address.nodes[0]
            client = Redis(host=host, port=port, db=address.database, **own)
        stack.push_async_callback(client.aclose)
        yield client
