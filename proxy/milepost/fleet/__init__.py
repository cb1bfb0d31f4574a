"""The backends as this replica sees them.

Which there are:

- `backend` is one inference server. `pools` groups the backends into a *pool* for each model, and
  `pool_routes` asks a pool to render or tokenise a prompt.
- `membership` adds and removes backends, and `discovery` finds them in DNS.
- `swaps` has a router load a model.

Whether they work:

- `health` watches each backend. It asks through `probing`, and decides through `judging`.
- `stalls` tells a backend that is stuck from one that is busy.
- `failures` leaves out a backend that fails what others serve.
- `crashes` finds the request that kills an engine.

Who may use them:

- `cache_users` records which tenants have used each cache.
- `slot_isolation` lets tenants take turns in one engine's slots.
"""
