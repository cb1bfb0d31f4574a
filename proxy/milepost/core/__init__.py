"""The values and protocols that every other package shares. Nothing here does I/O or reads a clock.

A *prompt* is a request's tokens, reduced to one key for each block. An *entry* is a prompt that an
engine has cached. A *mirror* is Milepost's copy of one backend's cache. For a `RoutingRequest` it
lists *candidates*: the ways in which that backend could serve it. The one that wins becomes a
`Lease`, which ends with the engine's `Usage`.

A *slot* is one of an engine's places for a sequence, and a *slot file* is a slot as the engine
saves it. A *plan* lists the saves and restores that come before a request.
"""
