"""A request's way through the proxy, over aiohttp.

`handler` takes each request through six phases:

| Phase | Module | With the help of |
|---|---|---|
| Read | `reading` | `access`, `routes`, `body_limits`, `decompression` |
| Identify | `identifying` | `naming` for its model, `folding` for what its template refuses |
| Choose | `choosing` | `waiting`, `retrying`, `suspects` |
| Prepare | `preparing` | `tenancy` |
| Relay | `relay`, `sockets` | `receiving`, `headers`, `answering` |
| Learn | `learning` | `watching`, `counting`, `advising`, `request_log`, `recording` |

An `Exchange` is one request, and an `Attempt` is its stay on one backend. The `Context` holds the
parts that all requests share.

Requests that run no model are answered by `own_routes`, `reads` and `streams`. Between requests,
`prefilling` works on the turns that `pauses` keeps. `server`, `tls` and `traffic` look after the
port and its connections.
"""
