"""A request's way through the proxy, over aiohttp.

`handler` has the six phases on one page, and each has a module: `reading`, `identifying`, `choosing`, `preparing`,
`relay` and `learning`. An `Exchange` is one request, filled in as it goes, and an `Attempt` is its stay on one backend.
Requests that run no model are answered by `own_routes`, `reads` and `streams`. `naming` finds a request's model, and
`folding` mends what its chat template refuses. Between requests, `prefilling` works on the turns that `pauses` keeps.
"""
