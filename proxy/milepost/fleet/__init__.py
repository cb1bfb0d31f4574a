"""The backends as this replica sees them.

A *pool* is the backends of one model. `membership` adds and removes backends, `discovery` finds them in DNS, `health`
probes them, and `stalls` tells one that is stuck from one that is busy. `failures` leaves out one that fails what
others serve, and `crashes` finds the request that kills one. `swaps` has a router load a model. `steering` runs a plan
on a backend, and the `store_*` modules do the checkpoint store's work between requests.
"""
