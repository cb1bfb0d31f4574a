"""A request's way through the proxy, over aiohttp.

`handler` takes each request through the six `phases`:

| Phase | With the help of |
|---|---|
| `read` | `callers`, `routes.classify`, and `access`, `body_limits` and `decompression` in `http` |
| `identify` | `naming` for its model, `folding` for what its template refuses |
| `choose` | `waiting`, `retrying` and `suspects` in `failures` |
| `prepare` | `tenancy` |
| `relay` | `receiving`, `headers` and `answering` in `http` |
| `learn` | `failures.watching`, `counting`, `advising`, `request_log`, `metering`, `recording` |

An `Exchange` is one request, and an `Attempt` is its stay on one backend. The `Context` holds the
parts that all requests share.

Requests that run no model are answered in `routes`. Between requests, `prefilling` works on the
turns that `pauses` keeps. `http` also looks after the port and its connections.
"""
