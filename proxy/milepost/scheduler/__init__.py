"""Decide which backend serves a request, and which of the waiting requests goes first.

The package is pure: it does no I/O, and the time is an argument. A *session* is one conversation of
a client's, and each of its requests is a *turn*. A decision goes through these modules:

- `fit` leaves out the backends that the request does not fit, and `shortlist` most of a big fleet.
- `choice` prices the others' candidates in seconds, and picks one. `displacement` adds what they
  cost other sessions, and `sessions` knows where those last ran and how likely they are to return.
- `admission` holds a request while a cache is too full for it.
- `fair_queue` orders the requests that wait, and `patience` limits how long they wait by choice.
- `arrival` keeps requests in order on their way to an engine.

`next_turn` plans prefills for a user's pause. The tuned terms are in `milepost.core.tuning`.
"""
